"""What must hold for quantized_gemm, quantized_mlp and quantized_moe, for every packing.

tests/core and tests/gpu each run it, with their own `device`.
"""

import numpy as np
import pytest
import reference
from expert_calls import Output, on_host
from packings import (
    PARTS,
    USUAL,
    VARIANTS,
    Variant,
    Weight,
    pack,
    plain_values,
    present,
    quantize,
    random_plain,
)

from paddle_tune import _core

DTYPES = "bfloat16", "float16"
SIXTEEN_BIT = [it for it in USUAL if not it.takes_fp8]
WITH_EXPERTS = [it for it in USUAL if "offsets" in it.packing.layouts]
INT4 = Variant("int4_16bit", 128)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def each_layout(variants):
    pairs = [(it, layout) for it in variants for layout in it.packing.layouts]
    return pytest.mark.parametrize(("variant", "layout"), pairs, ids=str)


def bound(variant, dtype):
    if variant.packing.lossy:
        return reference.FAST_BOUND
    if dtype == "float16":
        return 1e-3
    return 3e-3 if variant.takes_fp8 else 4e-3


def mlp_bound(gate_up, down, dtype):
    """Each of its intermediates is rounded. Rounding to fp8 magnifies a last bit's difference."""
    if down.variant.takes_fp8:
        return 2.5e-2
    return 1e-3 if dtype == "float16" and not gate_up.variant.takes_fp8 else 8e-3


def mlp_of(gate_up, down, x, expert=..., **activation):
    sums = gate_up.times(x, expert)
    if down.variant.takes_fp8:
        is_float16 = x.dtype == np.float16 and not gate_up.variant.takes_fp8
        sums = sums if is_float16 else sums.astype(reference.BFLOAT16)
    return down.times(reference.gated(sums, **activation), expert)


class Rows:
    """Expert e has counts[e] real rows. The rest of x is NaN."""

    def __init__(self, rng, device, layout, k, dtype, counts=(3, 0, 70, 17), size=1.0):
        self.device, self.layout, self.dtype = device, layout, dtype
        self.stack, routing = (len(counts),), np.int64(counts)
        if layout == "dense":
            self.stack, self.owners = (), np.zeros((2, sum(counts) // 2), int)
        elif layout == "masked":
            is_real = np.arange(max(counts) + 3) < np.c_[routing]
            self.owners = np.where(is_real, np.c_[: len(counts)], -1)
        else:
            self.owners = np.repeat([*range(len(counts)), -1], [*counts, 5])
            routing = np.cumsum([0, *counts], dtype=np.int32)
        self.x = rng.normal(0, size, (*self.owners.shape, k)).astype(reference.DTYPES[dtype])
        self.x[self.owners < 0] = np.nan
        self.arguments = {"layout": layout, "expected_m": 20}
        if layout != "dense":
            self.arguments["routing"] = device.put(routing)

    def error(self, op, expected_of, dtype=None, **arguments):
        """Of the real rows. Infinite if a guard was written, or an unused row is not zero."""
        put = self.device.put
        experts = np.unique(self.owners[self.owners >= 0])
        expected = np.concatenate(
            [expected_of(self.x[self.owners == e], e if self.stack else ...) for e in experts]
        )
        out = Output(self.device, (*self.owners.shape, expected.shape[1]), dtype or self.dtype)
        arguments = {"x": put(self.x), "out": out.tensor} | self.arguments | arguments
        op(**arguments, **self.device.options())
        result = self.device.get(self.device.wide(out.tensor))
        is_stale = self.layout == "offsets" and (result[self.owners < 0] != 0).any()
        if is_stale or not out.guards_are_intact():
            return np.inf
        return reference.relative_error(result[self.owners >= 0], expected)

    def gemm_error(self, w, **options):
        return self.error(_core.quantized_gemm, w.times, **w.arguments, **options)

    def mlp_error(self, gate_up, down, dtype=None, **activation):
        def expected_of(x, expert):
            return mlp_of(gate_up, down, x, expert, **activation)

        weights = gate_up.named("gate_up") | down.named("down")
        return self.error(_core.quantized_mlp, expected_of, dtype, **weights, **activation)


class QuantizedChecks:
    def weight(self, rng, variant, shape, **options):
        return Weight(rng, variant, shape, device=self.device, **options)

    def mlp(self, rng, variant, stack, down_variant=None, bias=0.3):
        gate_up = self.weight(rng, variant, (*stack, 160, 2 * 96), bias=bias)
        return gate_up, self.weight(rng, down_variant or variant, (*stack, 96, 160), bias=bias)

    def moe_error(
        self, rng, gate_up, down, dtype, size=1.0, router=1.0, out_dtype=None, **activation
    ):
        experts, hidden, _ = gate_up.values.shape
        x = rng.normal(0, size, (2, 19, hidden)).astype(reference.DTYPES[dtype])
        ids = rng.integers(-1, experts + 1, (2, 19, 3), np.int32)
        weights = rng.uniform(0, router, ids.shape).astype(np.float32)
        ids[0, 0], weights[0, 0], x[0, 0] = -1, np.nan, np.nan  # A server's padding.
        expected = np.zeros(x.shape)
        for e in range(experts):
            share = np.where(ids == e, weights, 0).sum(-1)
            own = share > 0
            expected[own] += np.c_[share[own]] * mlp_of(gate_up, down, x[own], e, **activation)
        out = Output(self.device, x.shape, out_dtype or dtype)
        arguments = gate_up.named("gate_up") | down.named("down") | self.device.options()
        tokens = map(self.device.put, (x, ids, weights))
        _core.quantized_moe(*tokens, out=out.tensor, **arguments, **activation)
        assert out.guards_are_intact()
        return reference.relative_error(self.device.get(self.device.wide(out.tensor)), expected)

    @each_layout(VARIANTS)
    @each_dtype
    def test_every_config_of_a_gemm(self, rng, variant, layout, dtype):
        n, k = self.device.ragged_shape
        rows = Rows(rng, self.device, layout, k, dtype)
        w = self.weight(rng, variant, (*rows.stack, k, n))
        configs = self.device.configs(variant.op(layout, *rows.stack), n, k)
        errors = {config: rows.gemm_error(w, config=config) for config in configs}
        assert {it: error for it, error in errors.items() if error > bound(variant, dtype)} == {}

    @pytest.mark.parametrize("variant", [it for it in USUAL if it.takes_fp8], ids=str)
    def test_x_that_is_already_fp8_gives_the_same_product(self, rng, variant):
        rows, w = (
            Rows(rng, self.device, "dense", 288, "bfloat16"),
            self.weight(rng, variant, (288, 32)),
        )
        x, x_scale = map(self.device.put, reference.quantize_fp8(rows.x, variant.x_groupsize))
        assert rows.gemm_error(w, x=x, x_scale=x_scale) <= bound(variant, "bfloat16")

    @each_layout(USUAL)
    def test_a_float32_output_keeps_the_product_beside_a_large_bias(self, rng, variant, layout):
        rows = Rows(rng, self.device, layout, 128, "float32" if variant.takes_fp8 else "float16")
        w = self.weight(rng, variant, (*rows.stack, 128, 32), bias=1000.0)
        assert 1000 * rows.gemm_error(w, dtype="float32") <= bound(variant, "bfloat16")

    @pytest.mark.parametrize("variant", [it for it in VARIANTS if not it.takes_fp8], ids=str)
    @pytest.mark.parametrize(("size", "x_size"), [(1e-6, 1e3), (1e3, 1e-3)])
    def test_float16_x_with_tiny_or_huge_weights(self, rng, variant, size, x_size):
        rows = Rows(rng, self.device, "dense", 256, "float16", size=x_size)
        assert rows.gemm_error(self.weight(rng, variant, (256, 32), size=size, bias=0)) <= 1e-3

    @each_layout(USUAL)
    @each_dtype
    def test_an_mlp(self, rng, variant, layout, dtype):
        rows = Rows(rng, self.device, layout, 160, dtype)
        weights = self.mlp(rng, variant, rows.stack)
        assert rows.mlp_error(*weights) <= mlp_bound(*weights, dtype)

    @pytest.mark.parametrize("variant", WITH_EXPERTS, ids=str)
    @each_dtype
    def test_a_moe(self, rng, variant, dtype):
        weights = self.mlp(rng, variant, (5,))
        assert self.moe_error(rng, *weights, dtype) <= mlp_bound(*weights, dtype)

    @pytest.mark.parametrize("variant", [INT4, Variant("int4_fp8", 128)], ids=str)
    def test_a_float32_moe_keeps_the_product_beside_a_large_bias(self, rng, variant):
        gate_up, _ = self.mlp(rng, variant, (5,))
        down = self.weight(rng, variant, (5, 96, 160), bias=1000.0)
        error = self.moe_error(rng, gate_up, down, "bfloat16", out_dtype="float32")
        assert 1000 * error <= mlp_bound(gate_up, down, "bfloat16")

    @pytest.mark.parametrize(
        "activation",
        [{"gate": "gelu"}, {"gate": "gelu_tanh"}, {"alpha": 1.702, "limit": 1.0, "up_offset": 1.0}],
        ids=str,
    )
    def test_each_activation(self, rng, activation):
        rows = Rows(rng, self.device, "dense", 160, "float16")
        assert rows.mlp_error(*self.mlp(rng, INT4, ()), **activation) <= 1e-3
        assert self.moe_error(rng, *self.mlp(rng, INT4, (3,)), "float16", **activation) <= 1e-3

    @pytest.mark.parametrize("other", [Variant("int4_fp8", 32), Variant("fp8_block", 128)], ids=str)
    @each_dtype
    def test_two_weights_may_differ_in_packing(self, rng, other, dtype):
        for first, second in (INT4, other), (other, INT4):
            weights = self.mlp(rng, first, (4,), second)
            rows = Rows(rng, self.device, "masked", 160, dtype)
            assert rows.mlp_error(*weights) <= mlp_bound(*weights, dtype)
            assert self.moe_error(rng, *weights, dtype) <= mlp_bound(*weights, dtype)

    @pytest.mark.parametrize("variant", SIXTEEN_BIT, ids=str)
    def test_float16_sums_past_65504_inside_an_mlp(self, rng, variant):
        rows = Rows(rng, self.device, "offsets", 160, "float16", size=5e3)
        gate_up = self.weight(rng, variant, (4, 160, 192), size=5.0, bias=1e5)
        assert abs(gate_up.times(rows.x[:3], 0)).mean() > 65504
        down = self.weight(rng, variant, (4, 96, 160), size=1e-9, bias=100.0)
        assert rows.mlp_error(gate_up, down) <= 1e-3
        # Each expert's output is then out of range too, but not their weighted sum.
        down = self.weight(rng, variant, (4, 96, 160), size=1e-5, bias=1e5)
        assert self.moe_error(rng, gate_up, down, "float16", size=5e3, router=1e-4) <= 1e-3

    @pytest.mark.parametrize("variant", SIXTEEN_BIT, ids=str)
    @pytest.mark.parametrize("activation", [{}, {"gate": "gelu"}], ids=str)
    @pytest.mark.parametrize(("first", "second"), [(1e-9, 1e16), (1e4, 1e-9)])
    def test_a_float16_mlp_takes_weights_of_any_size(self, rng, variant, activation, first, second):
        gate_up = self.weight(rng, variant, (4, 160, 192), size=first, bias=0)
        down = self.weight(rng, variant, (4, 96, 160), size=second, bias=0)
        for layout in "offsets", "masked":
            rows = Rows(rng, self.device, layout, 160, "float16")
            assert rows.mlp_error(gate_up, down, **activation) <= 1e-3
        assert self.moe_error(rng, gate_up, down, "float16", **activation) <= 1e-3

    @pytest.mark.parametrize("variant", SIXTEEN_BIT, ids=str)
    def test_float16_sums_of_one_sign_stay_in_range(self, rng, variant):
        """The largest elements times the largest x, over a long K."""
        k, rows = 8192, Rows(rng, self.device, "dense", 8192, "float16", counts=(2,))
        rows.x[:] = 1.999
        gate_up = self.weight(rng, variant, (k, 64), bias=0)
        gate_up.plain[0][:] = 0x77 if variant.packing.element == "e2m1" else 0xFF
        gate_up.plain[1][:] = abs(gate_up.plain[1]).max()
        gate_up.values = plain_values(variant, *gate_up.plain)
        for name, part in zip(PARTS, pack(variant, *gate_up.plain), strict=True):
            if part is not None:
                gate_up.arguments[name] = self.device.put(part)
        assert rows.mlp_error(gate_up, self.weight(rng, variant, (32, k), size=1e-4)) <= 1e-3

    @pytest.mark.parametrize("variant", VARIANTS, ids=str)
    @pytest.mark.parametrize("shape", [(32, 16), (288, 144), (3, 1056, 176)], ids=str)
    def test_packing_codes_on_the_device_gives_the_same_bytes(self, rng, variant, shape):
        def allocate(shape, dtype):
            return self.device.put(np.full(shape, 99, dtype))

        def codes_of(elements):
            arguments = [self.device.put(elements), variant.name]
            return _core.OPS["pack_codes"].apply(arguments, allocate, **self.device.options())[0]

        plain = random_plain(rng, variant, shape, 1.0)
        if not variant.packing.packs_codes_apart:
            with pytest.raises(ValueError, match="use pack_weight"):
                codes_of(plain[0])
            with pytest.raises(ValueError, match="use pack_weight"):
                on_host("pack_scales", *plain, *variant[:2], False)
            return
        _, *scales = present(on_host("pack_scales", *plain, *variant[:2], False))
        found = self.device.get(codes_of(plain[0])), *scales
        for part, expected in zip(found, pack(variant, *plain), strict=True):
            assert part is expected or (part.shape, part.tobytes()) == (
                expected.shape,
                expected.tobytes(),
            )

    def rounded_and_packed(self, variant, w, method):
        def allocate(shape, dtype):
            return self.device.put(np.full(shape, 99, reference.DTYPES.get(dtype, dtype)))

        arguments = [self.device.put(w), *variant[:2], method]
        plain = _core.OPS["round_weight"].apply(arguments, allocate, **self.device.options())
        return pack(variant, *map(self.device.get, plain), round_small_groups=True)

    @pytest.mark.parametrize("variant", [it for it in VARIANTS if not it.zeros], ids=str)
    @pytest.mark.parametrize("method", ["absmax", "mse"])
    def test_rounding_on_the_device_gives_the_quantisers_bytes(self, rng, variant, method):
        w = rng.standard_t(3, (288, 144)) * 10.0 ** rng.integers(-7, 2, 144)
        w[:128, 5], w[:, 6], w[32:64, 7] = 0, 0, 1e-40
        for dtype in reference.DTYPES.values():
            expected = quantize(variant, w.astype(dtype), method)
            found = self.rounded_and_packed(variant, w.astype(dtype), method)
            assert [it.tobytes() for it in found if it is not None] == [
                it.tobytes() for it in expected if it is not None
            ]

    @pytest.mark.parametrize("variant", USUAL, ids=str)
    @pytest.mark.parametrize("value", [np.nan, -np.inf])
    def test_rounding_on_the_device_hides_no_weight_that_is_not_finite(self, variant, value):
        w = np.zeros((128, 32), np.float32)
        w[70, 9] = value
        with pytest.raises(ValueError, match="weights must be finite"):
            self.rounded_and_packed(variant, w, "mse")
