"""What must hold for `moe` and swiglu_fp8. tests/core and tests/gpu each run it."""

import numpy as np
import pytest
import reference
from expert_calls import FP8, G64_ZEROS, G128, INT4, MXFP4, Experts, Output

from paddle_tune import _core

each_format = pytest.mark.parametrize("format", [INT4, G128, G64_ZEROS, MXFP4, FP8], ids=str)
CLAMPED = {"alpha": 1.702, "limit": 1.5, "up_offset": 1.0}


def quantized(device, op, x, k, groupsize, **activation):
    shape = (len(x), reference.blocks(k)) if groupsize > 0 else (len(x),)
    out = device.put(np.full((len(x), k), np.nan, reference.E4M3))
    scales = device.put(reference.poisoned(shape, "float32"))
    op(x, out, scales, groupsize=groupsize, **activation, **device.options())
    return out, scales


class Layer:
    def __init__(self, rng, device, format, experts, hidden, intermediate, **activation):
        self.device, self.format, self.activation = device, format, activation
        self.gate_up = Experts(rng, device, format, experts, 2 * intermediate, hidden)
        self.down = Experts(rng, device, format, experts, hidden, intermediate)
        self.arguments = {"groupsize": format.groupsize, **activation}
        for prefix in "gate_up", "down":
            for name, tensor in getattr(self, prefix).tensors.items():
                self.arguments[prefix if name == "weight" else f"{prefix}_{name}"] = tensor

    def tokens(self, rng, count, top_k, dtype="bfloat16", ids=np.int32, weights="float32"):
        """Some ids are no expert's, and some tokens name an expert twice."""
        return [
            rng.normal(size=(count, self.gate_up.k)).astype(reference.DTYPES[dtype]),
            rng.integers(-1, self.gate_up.count + 1, (count, top_k), ids),
            rng.uniform(0.1, 1, (count, top_k)).astype(reference.DTYPES[weights]),
        ]

    def launch(self, tensors, out, **options):
        _core.moe(*tensors, out=out, **self.arguments, **options, **self.device.options())

    def run(self, tokens, **options):
        out = Output(self.device, tokens[0].shape, tokens[0].dtype.name)
        self.launch(map(self.device.put, tokens), out.tensor, **options)
        assert out.guards_are_intact()
        return self.device.get(out.tensor)

    def exact(self, x, ids, weights):
        """In float64, with no activation quantised."""
        out = np.zeros(x.shape)
        for expert in np.unique(ids[(ids >= 0) & (ids < self.down.count)]):
            share = (weights.astype(np.float64) * (ids == expert)).sum(axis=1)
            own = np.flatnonzero(share)
            gates = self.device.get(
                self.gate_up.times(self.device.put(x[own].astype("f8")), expert)
            )
            hidden = self.device.put(reference.swiglu(gates, **self.activation))
            out[own] += share[own, None] * self.device.get(self.down.times(hidden, expert))
        return out

    def composed(self, x, ids, weights):
        """From the plain ops, sorted and summed here."""
        device, groupsize = self.device, 128 if self.format == FP8 else -1
        choices = np.flatnonzero((ids >= 0) & (ids < self.down.count))
        choices = choices[np.argsort(ids.flat[choices])]
        counts = np.bincount(ids.flat[choices], minlength=self.down.count)
        ends, tokens = device.put(np.cumsum(counts, dtype=np.int32)), choices // ids.shape[1]
        rows = device.put(x[tokens])
        for op, experts, activation in (
            (_core.quantize_fp8, self.gate_up, {}),
            (_core.swiglu_fp8, self.down, self.activation),
        ):
            operand = quantized(device, op, rows, experts.k, groupsize, **activation)
            rows = Output(device, (len(choices), experts.n)).tensor
            experts.launch("offsets", *operand, ends, rows)
        out = np.zeros(x.shape)
        shares = weights.reshape(-1, 1)[choices].astype(np.float64)
        np.add.at(out, tokens, shares * device.get(rows).astype(np.float64))
        return out

    def check(self, tokens, out=None):
        out = self.run(tokens) if out is None else out
        exact, composed = self.exact(*tokens), self.composed(*tokens)
        plain_error = reference.relative_error(composed.astype(out.dtype), exact)
        assert reference.relative_error(out, exact) <= 1.1 * plain_error < 0.09
        distances = np.linalg.norm(out.astype(np.float64) - composed, axis=1)
        assert (distances <= 0.08 * np.linalg.norm(composed, axis=1)).all()  # No token is lost.
        assert reference.relative_error(out, composed) <= 0.01


class MoeChecks:
    @each_format
    @pytest.mark.parametrize(("count", "top_k"), [(1, 8), (128, 8), (205, 5)])
    def test_as_accurate_as_the_plain_ops(self, rng, format, count, top_k):
        layer = Layer(rng, self.device, format, 9, 288, 160)
        layer.check(layer.tokens(rng, count, top_k))

    @pytest.mark.parametrize("top_k", [*range(1, 17), 64])
    def test_each_top_k_with_ragged_counts_of_choices(self, rng, top_k):
        layer = Layer(rng, self.device, G128, 5, 144, 48)
        for count in 7, 1024 // top_k + 1:
            layer.check(layer.tokens(rng, count, top_k))

    @pytest.mark.parametrize("count", [33, 300])
    @pytest.mark.parametrize("weights", ["float16", "bfloat16"])
    def test_other_dtypes_and_ids_that_only_look_valid_in_32_bits(self, rng, count, weights):
        layer = Layer(rng, self.device, G128, 4, 64, 32)
        tokens = layer.tokens(rng, count, 4, "float16", np.int64, weights)
        tokens[1][::3, 1], tokens[1][1::3, 2] = 2**32 + 1, -(2**32)
        layer.check(tokens)

    @pytest.mark.parametrize("experts", [33, 384, 1024])
    def test_many_experts(self, rng, experts):
        layer = Layer(rng, self.device, G128, experts, 64, 32)
        for count in 5, 140:
            tokens = layer.tokens(rng, count, 8)
            tokens[1][0, 0] = experts - 1
            layer.check(tokens)

    def test_gpt_oss_widths_with_its_clamped_swiglu(self, rng):
        layer = Layer(rng, self.device, MXFP4, 2, 2880, 96, **CLAMPED | {"limit": 7.0})
        layer.check(layer.tokens(rng, 9, 4))

    @pytest.mark.parametrize("count", [3, 600])
    def test_all_choices_on_one_expert_or_on_none(self, rng, count):
        layer = Layer(rng, self.device, G64_ZEROS, 4, 64, 32)
        x, ids, weights = layer.tokens(rng, count, 2)
        layer.check([x, np.full_like(ids, 2), weights])
        nobody = np.where(ids % 2, -1, 4).astype(np.int32)
        assert (layer.run([x, nobody, weights * np.nan]) == 0).all()

    @each_format
    def test_no_tokens(self, rng, format):
        layer = Layer(rng, self.device, format, 2, 32, 32)
        assert layer.run(layer.tokens(rng, 0, 2)).shape == (0, 32)

    @pytest.mark.parametrize("format", [G64_ZEROS, FP8], ids=str)
    def test_several_chunks_in_the_stated_workspace(self, rng, format):
        count, top_k, sizes = 8194, 16, (64, 16, 3)
        assert _core.moe_chunk_tokens(count, top_k) == 2732
        layer = Layer(rng, self.device, format, sizes[2], *sizes[:2])
        size = _core.moe_workspace_bytes(count, top_k, *sizes, format.groupsize, format.zeros)
        memory = self.device.put(np.full(size + 256, 0xFF, np.uint8))  # NaN in every float type.
        tokens = layer.tokens(rng, count, top_k)
        layer.check(tokens, layer.run(tokens, workspace=memory[:size]))
        assert (memory[size:] == 0xFF).all()

    @pytest.mark.parametrize("count", [16, 300])
    def test_the_same_bits_each_time(self, rng, count):
        layer = Layer(rng, self.device, G128, 8, 256, 64)
        tokens = layer.tokens(rng, count, 8)
        assert len({layer.run(tokens).tobytes() for _ in range(20)}) == 1

    @pytest.mark.parametrize("dtype", list(reference.DTYPES))
    @pytest.mark.parametrize("groupsize", [-1, 128])
    @pytest.mark.parametrize("activation", [{}, CLAMPED], ids=["silu", "clamped"])
    def test_swiglu_on_ragged_rows(self, rng, dtype, groupsize, activation):
        device = self.device
        for m, k in (1, 16), (37, 720), (3, 18448), (600, 2064):
            x = rng.normal(0, 2, (m, 2 * k)).astype(reference.DTYPES[dtype])
            x[0, :2] = -200, 9
            results = quantized(device, _core.swiglu_fp8, device.put(x), k, groupsize, **activation)
            values, scales = map(device.get, results)
            exact = reference.swiglu(x, **activation)
            np.testing.assert_allclose(scales, reference.quantize_fp8(exact, groupsize)[1], 1e-5)
            # Half a step of e4m3: a sixteenth of the value, or half its smallest number.
            least = reference.dequantize_fp8(np.full(exact.shape, 2.0**-10), scales)
            errors = np.abs(reference.dequantize_fp8(values, scales) - exact)
            assert (errors <= 1.001 * np.maximum(np.abs(exact) / 16, least)).all()
