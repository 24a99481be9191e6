"""gate_up's fused steps on Hopper, in every config: against the separate steps, and float64."""

import ctypes
import itertools

import numpy as np
import pytest
from gpu_experts import GATES, Experts
from gpu_gemms import KERNELS, USUAL, Rows, Variant, Weight, each
from gpu_tensors import (
    DEVICE,
    ORDINAL,
    compiled_tiles,
    every_config,
    needs_hopper,
    torch,
    with_launches,
)

from paddle_tune import _core
from paddle_tune.store.tuning_key import TuningKey

pytestmark = needs_hopper

FUSED, APART = "scatters=0 activates_apart=0", "scatters=1 activates_apart=1"
INT4 = Variant("int4_16bit", 128)
FP8_X = Variant("int4_fp8", 128)
BLOCK = Variant("fp8_block", 128)
ACTIVATING = [it for it in KERNELS if it == BLOCK or (it.dtype == "bfloat16" and not it.takes_fp8)]
EACH_KIND_OF_ROWS = [
    INT4,
    Variant("int4_16bit", 128, dtype="float16"),
    FP8_X,
    BLOCK,
]
FEW_LAUNCHES = "", "split_k=2 resident=2", "cluster_n=2 cluster_m=2"


def layer(rng, variant, count, hidden, inner, **activation):
    """Block-scaled weights are fused without a bias, and in whole blocks."""
    if variant == BLOCK:
        return Experts(
            rng, variant, count, hidden + -hidden % 128, inner + -inner % 128, False, **activation
        )
    return Experts(rng, variant, count, hidden, inner, **activation)


def gate_up_key(experts, layout):
    _, k, n = experts.weights["gate_up"].values.shape
    return experts.variant.op(layout, experts.count), n, k


def choose(experts, layout, config):
    op, n, k = gate_up_key(experts, layout)
    device = _core.device_info(ORDINAL)["name"]
    _core.set_table((TuningKey(op, m, n, k).text, device, config) for m in _core.LADDER)


def wrong_configs(experts, layout, call, error_of, *launches, fusion=FUSED):
    wrong = {}
    for config in every_config(*gate_up_key(experts, layout), *launches):
        if not (config or "").startswith("kernel=wgmma"):
            continue
        choose(experts, layout, f"{config} {APART}")
        apart = call()
        choose(experts, layout, f"{config} {fusion}")
        fused = call()
        if experts.variant == BLOCK:  # It may change tile, and skips a rounding to bfloat16.
            is_right = error_of(fused) <= min(1.05 * error_of(apart), experts.bound)
        else:
            is_right = torch.equal(fused.nan_to_num(1e4), apart.nan_to_num(1e4))
        if not is_right:
            wrong[config] = error_of(fused), error_of(apart)
    assert error_of(fused) <= experts.bound
    return wrong


def wrong_moes(experts, tokens, *launches, **options):
    def error_of(out):
        return experts.moe_error(tokens, out)

    return wrong_configs(
        experts, "offsets", lambda: experts.moe(tokens), error_of, *launches, **options
    )


def wrong_mlps(experts, layout, counts, *launches):
    rows, x = Rows(layout, counts), experts.x(sum(counts))
    padded, expected = rows.padded(x, experts.dtype), rows.by_expert(x, experts.exact)

    def call():
        out = torch.full(padded.shape, np.nan, dtype=experts.dtype, device=DEVICE)
        _core.quantized_mlp(x=padded, **experts.arguments(layout, out), **rows.arguments())
        if layout == "masked":  # Its other rows are unspecified.
            out = rows.padded(out.flatten(0, 1)[rows.real], experts.dtype)
        return out

    def error_of(out):
        return rows.errors(out[None], expected).item()

    return wrong_configs(experts, layout, call, error_of, *launches)


def launches_of(call):
    call()
    graph, count = torch.cuda.CUDAGraph(keep_graph=True), ctypes.c_size_t()
    with torch.cuda.graph(graph):
        call()
    handle = ctypes.c_void_p(graph.raw_cuda_graph())
    assert ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(count)) == 0
    return count.value


@each(ACTIVATING, ["dense", "offsets", "masked"])
def test_every_config_activates(rng, variant, layout):
    counts = [259] if layout == "dense" else [3, 0, 127, 1, 0, 161, 17]
    assert wrong_mlps(layer(rng, variant, len(counts), 2192, 272), layout, counts) == {}


@each(KERNELS, ["offsets"])
@pytest.mark.parametrize(("count", "top_k", "ids"), [(113, 9, np.int64), (330, 4, np.int32)])
def test_every_config_gathers(rng, variant, layout, count, top_k, ids):
    experts = layer(rng, variant, 7, 2192, 144)
    assert wrong_moes(experts, experts.tokens(count, top_k, ids)) == {}


@each([INT4, BLOCK])
@pytest.mark.parametrize("fusion", ["scatters=0 activates_apart=1", "scatters=1 activates_apart=0"])
def test_each_fusion_alone(rng, variant, fusion):
    experts = layer(rng, variant, 7, 2192, 144)
    assert wrong_moes(experts, experts.tokens(113, 9), *FEW_LAUNCHES, fusion=fusion) == {}


@pytest.mark.parametrize(
    ("first", "second"), itertools.permutations([INT4, FP8_X, BLOCK], 2), ids=str
)
def test_down_may_take_another_kind_of_rows(rng, first, second):
    experts = layer(rng, first, 5, 256, 128)
    experts.weights["down"] = Weight(rng, second, 5, 256, 128, size=128**-0.5)
    experts.bound = Experts(rng, BLOCK, 1, 16, 16).bound
    assert wrong_moes(experts, experts.tokens(90, 3), *FEW_LAUNCHES) == {}


@each([INT4, BLOCK])
@pytest.mark.parametrize("gate", GATES)
def test_each_gate_in_the_store(rng, variant, gate):
    experts = layer(rng, variant, 1, 256, 400, **GATES[gate])
    assert wrong_mlps(experts, "dense", [141], *FEW_LAUNCHES) == {}


@each([INT4, BLOCK], ["dense", "offsets"])
def test_a_cta_activates_several_tiles(rng, variant, layout):
    counts = [2309] if layout == "dense" else [1500, 0, 809]
    assert (
        wrong_mlps(layer(rng, variant, len(counts), 272, 2064), layout, counts, *FEW_LAUNCHES) == {}
    )


@each(EACH_KIND_OF_ROWS)
@pytest.mark.parametrize("count", [100, 3000])
def test_a_cta_gathers_several_tiles(rng, variant, count):
    experts = layer(rng, variant, 40, 272, 1040)
    assert wrong_moes(experts, experts.tokens(count, 8), *FEW_LAUNCHES) == {}


@pytest.mark.parametrize("count", [1, 32, 33, 256, 257, 1024, 1025])
def test_the_sort_takes_any_number_of_experts(rng, count):
    experts = layer(rng, INT4, count, 80, 48)
    for tokens, top_k in (1, 3), (1024, 1), (16, 64):
        assert wrong_moes(experts, experts.tokens(tokens, top_k), *FEW_LAUNCHES) == {}


@each(EACH_KIND_OF_ROWS)
@pytest.mark.parametrize("count", [60, 600])
@pytest.mark.parametrize("padding_id", [-1, 0, 5, 2**32 + 1, -(2**32)])
def test_fused_rows_beside_nan_padding(rng, variant, count, padding_id):
    experts = layer(rng, variant, 5, 144, 64)
    x, ids, weights = tokens = experts.tokens(count, 4, np.int64)
    ids[:20] = 3
    x[37:], ids[37:], weights[37:] = np.nan, padding_id, np.nan
    out = experts.moe(tokens)
    assert experts.moe_error([it[:37] for it in tokens], out[:37]) <= experts.bound
    if padding_id:
        assert (out[37:] == 0).all()
        assert (experts.moe([it[37:] for it in tokens]) == 0).all()


@each(it for it in USUAL if it in ACTIVATING or it in EACH_KIND_OF_ROWS)
def test_every_fused_tile_at_the_edges_of_its_buffers(rng, variant):
    """Small enough for memcheck."""
    experts = layer(rng, variant, 3, 336, 48)
    for count in 19, 350:
        assert wrong_moes(experts, experts.tokens(count, 3), *FEW_LAUNCHES[:2]) == {}
    assert wrong_mlps(experts, "dense", [67], *FEW_LAUNCHES[:2]) == {}


def fused_configs(experts, layout, launch):
    """Chooses each in turn."""
    op, n, k = gate_up_key(experts, layout)
    configs = with_launches(op, n, k, compiled_tiles(op), [launch])
    for config in (it for it in configs if it.startswith("kernel=wgmma")):
        choose(experts, layout, f"{config} {FUSED}")
        yield config


@each(EACH_KIND_OF_ROWS)
def test_every_fused_barrier_in_few_experts(rng, variant):
    """Small enough for racecheck, and deep enough to go round the ring of stages."""
    experts = layer(rng, variant, 1, 1552, 16)
    tokens = experts.tokens(20, 2)
    for launch in FEW_LAUNCHES[:2]:
        for config in fused_configs(experts, "offsets", launch):
            assert experts.moe_error(tokens, experts.moe(tokens)) <= experts.bound, config


@pytest.mark.parametrize("launch", FEW_LAUNCHES[:2])
def test_every_fused_barrier_in_few_ctas(rng, launch):
    experts = layer(rng, INT4, 1, 1552, 16)
    for config in fused_configs(experts, "dense", launch):
        assert experts.mlp_error("dense", [9]) <= experts.bound, config


@each(it for it in USUAL if it.dtype == "bfloat16" and not it.takes_fp8)
@pytest.mark.parametrize(("count", "moe_launches"), [(1, 2), (16, 3), (128, 3), (1024, 4)])
def test_the_launches_of_a_bfloat16_layer(rng, variant, count, moe_launches):
    experts = Experts(rng, variant, 64, 512, 128)
    tokens = experts.tokens(count, 8)
    out, workspace = torch.empty_like(tokens[0]), tokens[0].new_empty(16 << 20)
    assert launches_of(lambda: experts.moe(tokens, out, workspace=workspace)) == moe_launches

    def mlp():
        _core.quantized_mlp(x=tokens[0], workspace=workspace, **experts.arguments("dense", out))

    assert launches_of(mlp) == 2
