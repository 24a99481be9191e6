"""`moe` where Hopper runs it in two launches: few tokens, and K in multiples of 64."""

import gpu_experts
import numpy as np
import pytest
import reference
from gpu_experts import GATES, gated
from gpu_gemms import ALL, Variant, Weight, each
from gpu_tensors import IS_HOPPER, captured, gpu, needs_hopper, torch

from paddle_tune import _core

SIXTEEN_BIT = [it for it in ALL if not it.takes_fp8]
FP8 = [it for it in ALL if it.name in ("int4_fp8", "mxfp4_fp8", "fp8_channel")]
EACH_KERNEL = [
    Variant(name, 128, dtype=dtype)
    for name in ("int4_16bit", "int4_fp8")
    for dtype in ("bfloat16", "float16")
]
EXPERTS = 32


def quantized(rows):
    values, scales = reference.quantize_fp8(rows.float().cpu().numpy(), -1)
    return gpu(reference.dequantize_fp8(values, scales))


class Experts(gpu_experts.Experts):
    """For fp8 x on Hopper, the reference rounds where the grouped GEMMs do, which allows a bound
    well below the cost of e4m3. What is left are the few values that round the other way."""

    def __init__(self, rng, variant, *sizes, **options):
        super().__init__(rng, variant, *sizes, **options)
        self.rounds = variant.takes_fp8 and IS_HOPPER
        self.bound = 0.025 if self.rounds else self.bound

    def exact(self, x, expert):
        if not self.rounds:
            return super().exact(x, expert)

        def times(rows, name):
            product = quantized(rows) @ self.weights[name].values[expert]
            return product + self.biases[name][expert] if self.biases else product

        both = times(x, "gate_up").bfloat16().double()
        return times(gated(both, **self.activation), "down")


def error_of(experts, tokens):
    return experts.moe_error(tokens, experts.moe(tokens))


@each(SIXTEEN_BIT + FP8)
@pytest.mark.parametrize(("hidden", "inner"), [(448, 192), (64, 64)])
def test_few_tokens_on_ragged_rows(rng, variant, hidden, inner):
    experts = Experts(rng, variant, EXPERTS, hidden, inner, bias=hidden > 64)
    for count, top_k, ids in (1, 1, np.int32), (1, 8, np.int64), (2, 5, np.int32), (7, 3, np.int64):
        assert error_of(experts, experts.tokens(count, top_k, ids)) <= experts.bound, (count, top_k)


@each(EACH_KERNEL)
@pytest.mark.parametrize(("hidden", "inner"), [(9280, 64), (64, 4160), (1024, 1024)])
def test_few_tokens_in_any_number(rng, variant, hidden, inner):
    experts = Experts(rng, variant, 12, hidden, inner)
    for count, top_k in (1, 2), (1, 12), (3, 4), (12, 1), (5, 5), (32, 1), (1, 32), (3, 11):
        assert error_of(experts, experts.tokens(count, top_k)) <= experts.bound, (count, top_k)


@each(EACH_KERNEL)
def test_every_barrier_in_few_tokens_that_crowd_one_expert(rng, variant):
    experts = Experts(rng, variant, 6, 704, 64)
    for count, top_k in (1, 8), (2, 8), (6, 5):
        tokens = experts.tokens(count, top_k)
        tokens[1][:, 1:-1] = 5
        assert error_of(experts, tokens) <= experts.bound, (count, top_k)


@needs_hopper
@each(EACH_KERNEL)
def test_few_tokens_look_up_no_config_on_hopper(rng, variant):
    experts = Experts(rng, variant, EXPERTS, 128, 64)
    _core.reset_counters()
    experts.moe(experts.tokens(1, 8))
    assert not _core.missed_keys()
    experts.moe(experts.tokens(100, 8))
    assert _core.missed_keys()


@each(EACH_KERNEL)
@pytest.mark.parametrize("gate", GATES)
def test_few_tokens_through_each_gate_to_float32(rng, variant, gate):
    experts = Experts(rng, variant, EXPERTS, 192, 128, **GATES[gate])
    tokens = experts.tokens(2, 4)
    tokens[2] = tokens[2].to(experts.dtype)
    out = experts.moe(tokens, torch.full_like(tokens[0], np.nan, dtype=torch.float32))
    assert experts.moe_error(tokens, out) <= experts.bound


@each(EACH_KERNEL)
@pytest.mark.parametrize("padding_id", [-1, 0, EXPERTS, 2**32 + 1, -(2**32)])
def test_few_tokens_beside_nan_padding(rng, variant, padding_id):
    experts = Experts(rng, variant, EXPERTS, 192, 64)
    x, ids, weights = tokens = experts.tokens(4, 4, np.int64)
    ids[0, 0] = 0
    x[2:], ids[2:], weights[2:] = np.nan, padding_id, np.nan
    out = experts.moe(tokens)
    assert experts.moe_error([it[:2] for it in tokens], out[:2]) <= experts.bound
    if padding_id:
        assert (out[2:] == 0).all()
        assert (experts.moe([it[2:] for it in tokens]) == 0).all()


@each(it for it in SIXTEEN_BIT if it.dtype == "float16")
@pytest.mark.parametrize(("first", "second"), [(1e-9, 1e16), (1e4, 1e-9)])
def test_few_float16_tokens_take_weights_of_any_size(rng, variant, first, second):
    experts = Experts(rng, variant, 8, 192, 64, bias=False)
    experts.weights["gate_up"] = Weight(rng, variant, 8, 128, 192, size=first)
    experts.weights["down"] = Weight(rng, variant, 8, 192, 64, size=second)
    assert error_of(experts, experts.tokens(1, 4)) <= 1e-3


@each(it for it in EACH_KERNEL if it.takes_fp8)
def test_each_of_few_tokens_has_its_own_fp8_scale(rng, variant):
    experts = Experts(rng, variant, 2, 4288, 64, bias=False)
    x, ids, _ = tokens = experts.tokens(6, 1)
    ids[:], x[5] = 1, 0
    x[0] *= 1e-3
    x[1, -1] = x[2, 0] = x[3, 2049] = -300
    out = experts.moe(tokens, torch.full_like(x, np.nan, dtype=torch.float32))
    assert (out[5] == 0).all()
    for i in range(5):
        assert experts.moe_error([it[[i]] for it in tokens], out[[i]]) <= experts.bound, i


@each(EACH_KERNEL)
def test_one_nan_spoils_only_its_own_of_few_tokens(rng, variant):
    experts = Experts(rng, variant, 2, 192, 64)
    x, _, _ = tokens = experts.tokens(4, 2)
    x[3, 191] = np.nan
    out = experts.moe(tokens)
    assert out[3].isnan().all()
    assert experts.moe_error([it[:3] for it in tokens], out[:3]) <= experts.bound


@each(EACH_KERNEL)
def test_few_tokens_give_the_same_bits_each_time(rng, variant):
    experts = Experts(rng, variant, 6, 1088, 320)
    tokens = experts.tokens(3, 4)
    first = experts.moe(tokens)
    assert all(torch.equal(experts.moe(tokens), first) for _ in range(10))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Variant("int8_16bit", -1), Variant("nvfp4_16bit", 16)),
        (Variant("fp8_channel", -1), Variant("int4_fp8", 32, True)),
    ],
    ids=str,
)
def test_few_tokens_take_two_packings(rng, first, second):
    experts = Experts(rng, first, 8, 192, 64)
    experts.weights["down"] = Weight(rng, second, 8, 192, 64)
    assert error_of(experts, experts.tokens(2, 4)) <= experts.bound


@each(EACH_KERNEL)
def test_a_graph_of_few_tokens_reads_the_routing_that_it_makes(rng, variant):
    """The kernel that writes the ids may still run when ours start."""
    experts = Experts(rng, variant, EXPERTS, 512, 128)
    x, ids, weights = tokens = experts.tokens(2, 8)
    source, out = ids.clone(), torch.empty_like(x)
    graph = captured(lambda: experts.moe([x, torch.add(source, 0, out=ids), weights], out))
    for _ in range(4):
        source.copy_(gpu(rng.integers(0, EXPERTS, (2, 8), np.int32)))
        out.fill_(np.nan)
        graph.replay()
        assert experts.moe_error(tokens, out) <= experts.bound
