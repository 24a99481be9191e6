"""The quantisers and the fp8 x int4 GEMM as Paddle ops."""

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle_tensors import array, paddle, same_bits, tensor, tensors
from reference import DTYPES, ERROR_BOUND, relative_error

from paddle_tune import _core, ops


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


def test_no_tokens(rng):
    (_, weight, scale), _ = operands(rng)
    x, x_scale = ops.quantize_fp8(paddle.zeros([0, 64]))
    assert ops.fp8int4_gemm(x, weight, scale, x_scale=x_scale).shape == [0, 32]


def test_views_and_other_spellings(rng):
    (x, weight, scale), expected = operands(rng, tokens=(6,))
    out = ops.fp8int4_gemm(
        x.view("int8")[2:].view("float8_e4m3fn"),
        weight,
        paddle.stack([scale, scale], axis=1)[:, 1],
        groupsize=np.int64(-1),
        out_scale=paddle.to_tensor(2.0),
        out_dtype=paddle.float16,
    )
    assert relative_error(array(out), 2 * expected[2:]) < ERROR_BOUND["float16"]


def test_every_forced_config(rng):
    given, expected = operands(rng)
    for config, _ in _core.candidates(_core.fp8int4_op(), 3, 32, 64, _core.CPU):
        out = ops.fp8int4_gemm(*given, config=config)
        assert relative_error(array(out), expected) < ERROR_BOUND["bfloat16"]


@pytest.mark.parametrize("groupsize", [-1, 128])
@pytest.mark.parametrize("dtype", sorted(DTYPES))
def test_quantisers(rng, dtype, groupsize):
    w = rng.normal(size=(192, 48)).astype(DTYPES[dtype])
    weight, scale = ops.quantize_int4(tensor(w), groupsize, dtype)
    q, expected_scale = reference.quantize_int4(w, groupsize, dtype)
    assert same_bits(ops.unpack_int4(weight), q)
    assert same_bits(ops.pack_int4(tensor(q)), weight)
    assert same_bits(scale, expected_scale)

    x = np.ascontiguousarray(w.T).reshape(4, 12, 192)
    results = ops.quantize_fp8(tensor(x), groupsize)
    assert all(map(same_bits, results, reference.quantize_fp8(x, groupsize)))


@pytest.mark.parametrize(
    ("change", "error", "said"),
    [
        ({"x": np.zeros((3, 64))}, TypeError, "x must be a Paddle tensor, not ndarray"),
        ({"weight": None}, TypeError, "weight must be a Paddle tensor, not None"),
        ({"x": paddle.zeros([3, 64], "float64")}, TypeError, "^x .*float64.*float8_e4m3fn"),
        ({"x": paddle.empty([3, 48], "float8_e4m3fn")}, ValueError, r"^x .*\[3, 48\].*K=64"),
        ({"bias": paddle.zeros([16])}, ValueError, r"^bias .*\[16\].*\[32\]"),
        ({"bias": [0.0] * 32}, TypeError, "bias must be a Paddle tensor, not list"),
        ({"groupsize": 32}, ValueError, r"^scale .*groupsize=32.*\[2, 32\]"),
        ({"groupsize": 48}, ValueError, "groupsize.*48"),
        ({"groupsize": 2**32}, ValueError, "groupsize.*4294967296"),
        ({"groupsize": 32.0}, TypeError, "groupsize must be an integer, not 32.0"),
        ({"out_dtype": "float32"}, ValueError, "out_dtype must be bfloat16 or float16"),
        ({"out_dtype": ["float16"]}, ValueError, "out_dtype"),
        ({"out_scale": "2"}, TypeError, "out_scale must be a number, not '2'"),
        ({"out_scale": paddle.ones([], "bfloat16").numpy()}, TypeError, "bits of bfloat16"),
        ({"out_scale": paddle.ones([1], "bfloat16").numpy()[0]}, TypeError, "bits of bfloat16"),
        ({"out_scale": paddle.ones([2])}, ValueError, r"out_scale .*\[2\]"),
        ({"fast_accum": "no"}, TypeError, "fast_accum must be True or False"),
        ({"config": 3}, TypeError, "config must be"),
        ({"config": "kernel=nonesuch"}, ValueError, "nonesuch"),
    ],
)
def test_bad_argument(rng, change, error, said):
    given = dict(zip(["x", "weight", "scale"], operands(rng)[0], strict=True))
    with pytest.raises(error, match=said) as caught:
        ops.fp8int4_gemm(**given | change)
    assert "\n" not in str(caught.value)


def test_bad_weights():
    with pytest.raises(ValueError, match="1368"):
        ops.quantize_int4(paddle.ones([1368, 16]))
    with pytest.raises(ValueError, match="(?i)nan"):
        ops.quantize_int4(paddle.full([16, 16], float("nan")))
    with pytest.raises(ValueError, match="-8"):
        ops.pack_int4(paddle.to_tensor(np.full((16, 16), 8, np.int8)))
    with pytest.raises(TypeError, match="int64"):
        ops.pack_int4(paddle.zeros([16, 16], "int64"))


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
