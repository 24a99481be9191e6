"""The quantisers and the fp8 x int4 GEMM as Paddle ops."""

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle_tensors import array, paddle, same_bits, tensor, tensors
from reference import DTYPES, ERROR_BOUND, relative_error

from paddle_tune import ops


def operands(rng, tokens=(3,), n=32, k=64):
    q = reference.random_int4(rng, k, n)
    x, scale = reference.random_e4m3(rng, (*tokens, k)), rng.uniform(0.5, 1, n).astype(np.float16)
    weight = reference.pack_int4(q)
    return tensors(x, weight, scale), reference.fp8int4_gemm(x, q, scale)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1000),
    tokens=st.lists(st.integers(1, 5), max_size=3),
    n=st.sampled_from([16, 48, 144]),
    k=st.sampled_from([16, 192, 272]),
    groupsize=st.sampled_from([-1, 0, 32, 64, 128]),
    scale_dtype=st.sampled_from(sorted(DTYPES)),
    out_dtype=st.sampled_from(sorted(ERROR_BOUND)),
    extras=st.sets(st.sampled_from(["zero_points", "bias", "x_scale"])),
    fast_accum=st.booleans(),
)
def test_every_variant(seed, tokens, n, k, groupsize, scale_dtype, out_dtype, extras, fast_accum):
    rng = np.random.default_rng(seed)
    x, q = reference.random_e4m3(rng, (*tokens, k)), reference.random_int4(rng, k, n)
    shape = (reference.blocks(k, groupsize), n) if groupsize > 0 else (n,)
    scale = rng.uniform(0.5, 1, shape).astype(DTYPES[scale_dtype])
    optional = {
        "zero_points": rng.normal(size=shape).astype(scale.dtype),
        "bias": rng.normal(size=n).astype(DTYPES[out_dtype]),
        "x_scale": np.asarray(rng.uniform(0.5, 2, tokens), np.float32),
    }
    chosen = {name: optional[name] for name in extras if name != "zero_points" or groupsize > 0}
    common = {"groupsize": groupsize, "out_scale": 0.125}
    out = ops.fp8int4_gemm(
        *tensors(x, reference.pack_int4(q), scale),
        **{name: tensor(value) for name, value in chosen.items()},
        **common,
        out_dtype=out_dtype,
        fast_accum=fast_accum,
    )
    assert (out.shape, array(out).dtype.name) == ([*tokens, n], out_dtype)
    expected = reference.fp8int4_gemm(x, q, scale, **chosen, **common)
    assert relative_error(array(out), expected) < ERROR_BOUND[out_dtype]


def quantized_matmul(x, w):
    weight, scale = ops.quantize_int4(w, 32)
    x_fp8, x_scale = ops.quantize_fp8(x)
    weight = ops.pack_int4(ops.unpack_int4(weight))
    return ops.fp8int4_gemm(
        x_fp8, weight, scale, x_scale=x_scale, groupsize=32, out_dtype="float16"
    )


def test_static_program_with_dynamic_m():
    specs = [paddle.static.InputSpec([None, 64]), paddle.static.InputSpec([64, 32])]
    static = paddle.jit.to_static(quantized_matmul, input_spec=specs, full_graph=True)
    (inferred,) = static.concrete_program.outputs
    assert (inferred.shape, inferred.dtype) == ([-1, 32], paddle.float16)
    w = paddle.randn([64, 32])
    for m in (1, 7, 0):
        x = paddle.randn([m, 64])
        assert same_bits(static(x, w), quantized_matmul(x, w))


def test_default_to_static_needs_no_graph_break():
    from paddle.jit.sot.utils import min_graph_size_guard, strict_mode_guard

    w = paddle.randn([64, 32])
    static = paddle.jit.to_static(quantized_matmul, full_graph=False, backend=None)
    with min_graph_size_guard(0), strict_mode_guard(True):
        for m in (2, 5, 9):
            x = paddle.randn([m, 64])
            assert same_bits(static(x, w), quantized_matmul(x, w))


def test_bad_arguments_under_to_static(rng):
    (x, weight, scale), _ = operands(rng)

    def traced(**keywords):
        def gemm(x, weight, scale):
            return ops.fp8int4_gemm(x, weight, scale, **keywords)

        return paddle.jit.to_static(gemm, full_graph=True)

    with pytest.raises(ValueError, match="scale has shape"):
        traced(groupsize=32)(x, weight, scale)
    with pytest.raises(TypeError, match="float8_e4m3fn"):
        traced()(paddle.zeros([3, 64]), weight, scale)
    with pytest.raises(TypeError, match="out_scale must be a float"):
        traced(out_scale=paddle.to_tensor(2.0))(x, weight, scale)
    with pytest.raises(ValueError, match="1368"):
        paddle.jit.to_static(quantized_matmul, full_graph=True)(
            paddle.ones([2, 1368]), paddle.ones([1368, 16])
        )


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_with_weights_from_a_closure(rng, full_graph):
    (x, weight, scale), expected = operands(rng)

    def gemm(x):
        return ops.fp8int4_gemm(x, weight, scale)

    out = paddle.jit.to_static(gemm, full_graph=full_graph, backend=None)(x)
    assert relative_error(array(out), expected) < ERROR_BOUND["bfloat16"]


def test_the_mse_method_multiplies_with_less_error(rng):
    w, x = rng.standard_normal((256, 32), np.float32), reference.random_e4m3(rng, (64, 256))
    errors = {}
    for method in "absmax", "mse":
        weights = ops.quantize_int4(tensor(w), 128, method=method)
        out = ops.fp8int4_gemm(tensor(x), *weights, groupsize=128)
        errors[method] = reference.relative_error(array(out), x.astype(np.float64) @ w)
    assert errors["mse"] < 0.9 * errors["absmax"]
    with pytest.raises(ValueError, match="method must be absmax or mse, not 'gptq'"):
        ops.quantize_int4(tensor(w), method="gptq")
