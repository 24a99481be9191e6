"""Every Paddle op gives the same bits eagerly, compiled and saved, whatever its inputs' strides."""

import ctypes
import inspect
import pickle

import numpy as np
import pytest
import reference
from command_line import ROOT
from paddle_tensors import array, paddle, same_bits, tensor, tensors
from reference import BFLOAT16, random_block_lhs, random_block_rhs, relative_error

from paddle_tune import ops

pytestmark = pytest.mark.filterwarnings("ignore:no variable in your model")
M, N, K, EXPERTS = 6, 32, 256, 2
GPT_OSS = ops.Swiglu(1.702, 7, 1)


def block_gemm(gemm, *hints):
    def call(lhs, lhs_scales, rhs, rhs_scales, *routing):
        out = paddle.full([*lhs.shape[:-1], N], 1e9, "bfloat16")
        gemm((lhs, lhs_scales), (rhs, rhs_scales), out, *routing, *hints)
        return out.astype("float32")

    return call


def with_mxfp4(gemm, *hints):
    return lambda x, *rest: gemm(x, rest[:3], *rest[3:], *hints)


def calls(rng):
    """For each op, a function and its inputs."""

    def normal(*shape, dtype=np.float32):
        return rng.standard_normal(shape).astype(dtype)

    def fp8int4(x, weight, scale, zero_points, bias, x_scale):
        options = {"zero_points": zero_points, "bias": bias, "x_scale": x_scale, "groupsize": 64}
        return ops.fp8int4_gemm(x, weight, scale, **options)

    def moe(x, ids, weights, *parts):
        options = {"down_bias": parts[4], "activation": GPT_OSS}
        return ops.moe(x, ids, weights, parts[:2], parts[2:4], **options)

    def int4_experts(k, n):
        packed = [reference.pack_int4(reference.random_int4(rng, k, n)) for _ in range(EXPERTS)]
        return np.stack(packed), normal(EXPERTS, n)

    def mxfp4(*shape):
        return map(array, ops.pack_mxfp4(*tensors(*reference.random_mxfp4(rng, *shape))))

    int4, padded = int4_experts(K, N), reference.random_e4m3(rng, (EXPERTS, M, K))
    offsets, counts = np.int64([0, 2, M]), np.int32([M, M])
    q, x = reference.random_int4(rng, K, N), reference.random_e4m3(rng, (M, K))
    experts, weight = random_block_rhs(rng, EXPERTS, N, K), reference.pack_int4(q)
    return {
        "fp8int4_gemm": (fp8int4, [x, weight, normal(4, N), normal(4, N), normal(N), normal(M)]),
        "fp8_gemm": (
            block_gemm(ops.fp8_gemm),
            [*random_block_lhs(rng, M, K), *random_block_rhs(rng, N, K)],
        ),
        "fp8_grouped_gemm_contiguous": (
            block_gemm(ops.fp8_grouped_gemm_contiguous),
            [*random_block_lhs(rng, 130, K), *experts, np.repeat(np.int32([1, 0]), [128, 2])],
        ),
        "fp8_grouped_gemm_masked": (
            block_gemm(ops.fp8_grouped_gemm_masked, M),
            [*random_block_lhs(rng, EXPERTS, M, K), *experts, np.int32([[M], [2]])],
        ),
        "matmul": (ops.addmm, [normal(M, N), normal(M, K), normal(K, N)]),
        "mixed_mm": (ops.mixed_mm, [normal(M, K, dtype=BFLOAT16), q, normal(N)]),
        "gather_rows": (ops.gather_rows, [normal(M, N), rng.integers(M, size=(3, 2))]),
        "quantize_fp8": (ops.quantize_fp8, [normal(M, K)]),
        "quantize_int4": (ops.quantize_int4, [normal(K, N)]),
        "quantize_int4_mse": (lambda w: ops.quantize_int4(w, 64, method="mse"), [normal(K, N)]),
        "pack_int4": (ops.pack_int4, [q]),
        "unpack_int4": (ops.unpack_int4, [weight]),
        "shard_int4": (lambda it: ops.shard_int4(it, "k", 2, 1), [weight]),
        "pack_mxfp4": (ops.pack_mxfp4, reference.random_mxfp4(rng, EXPERTS, N, K)),
        "quantize_fp8_blocks": (ops.quantize_fp8_blocks, [normal(EXPERTS, N, K)]),
        "swiglu_fp8": (ops.swiglu_fp8, [normal(M, K)]),
        "fp8int4_grouped_gemm": (ops.fp8int4_grouped_gemm, [x, *int4, offsets]),
        "fp8int4_grouped_gemm_masked": (
            lambda *inputs: ops.fp8int4_grouped_gemm_masked(*inputs, M),
            [padded, *int4, counts],
        ),
        "fp8fp4_gemm": (with_mxfp4(ops.fp8fp4_gemm), [x, *mxfp4(N, K)]),
        "fp8fp4_grouped_gemm": (
            with_mxfp4(ops.fp8fp4_grouped_gemm),
            [x, *mxfp4(EXPERTS, N, K), offsets],
        ),
        "fp8fp4_grouped_gemm_masked": (
            with_mxfp4(ops.fp8fp4_grouped_gemm_masked, M),
            [padded, *mxfp4(EXPERTS, N, K), counts],
        ),
        "moe": (
            moe,
            [
                normal(M, K, dtype=BFLOAT16),
                rng.integers(-1, EXPERTS + 1, (M, 2)),
                normal(M, 2),
                *int4,
                *int4_experts(N // 2, K),
                normal(EXPERTS, K),
            ],
        ),
    }


OPS = sorted(set(ops.__all__) - {"Swiglu", "addmm"})


def alike(x):
    return paddle.static.MetaTensor(dtype=x.dtype, shape=x.shape)


@paddle.static.register_op(infer_meta=alike, input_names=["x"], output_names=["view"])
def strided(x):
    """The same values, column-major and with gaps, as another library's op may give them."""
    values = array(x)
    buffer = tensor(np.stack([values.T, np.ones_like(values.T)], axis=-1))
    strides = [2 * int(np.prod(values.shape[:axis])) for axis in range(values.ndim)]
    return paddle._C_ops.as_strided(buffer, x.shape, strides, 0)


class Model(paddle.nn.Layer):
    def __init__(self, function, strides=False):
        super().__init__()
        self.function, self.strides = function, strides

    def forward(self, inputs):
        return self.function(*[strided(it) if self.strides else it for it in inputs])


def compiled(model, inputs, _):
    return paddle.jit.to_static(model, full_graph=True, backend=None)(list(inputs))


def saved(model, inputs, folder):
    """Paddle cannot save an op that is written in Python, so the views come from outside."""
    specs = list(map(paddle.static.InputSpec.from_tensor, inputs))
    paddle.jit.save(Model(model.function), str(folder / "model"), [specs])
    return paddle.jit.load(str(folder / "model"))(
        *map(strided, inputs) if model.strides else inputs
    )


def translated(model, inputs, _):
    """Paddle's default for to_static, which follows the bytecode."""
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
    from paddle.jit.sot.utils import min_graph_size_guard, strict_mode_guard

    OpcodeExecutorCache().clear()  # It does not tell one Model's function from another's.
    with min_graph_size_guard(0), strict_mode_guard(True):
        return paddle.jit.to_static(model, full_graph=False, backend=None)(list(inputs))


def eager(model, inputs, _):
    return model(inputs)


@pytest.mark.parametrize("strides", [False, True])
@pytest.mark.parametrize("run", [eager, compiled, saved])
@pytest.mark.parametrize("name", OPS)
def test_the_bits_of_a_plain_eager_call(rng, tmp_path, name, run, strides):
    function, inputs = calls(rng)[name]
    inputs = tensors(*inputs)
    expected = paddle.utils.flatten(function(*inputs))
    results = paddle.utils.flatten(run(Model(function, strides), inputs, tmp_path))
    assert [same_bits(*pair) for pair in zip(results, expected, strict=True)] == [True] * len(
        expected
    )


@pytest.mark.parametrize("name", OPS)
def test_translated_bytecode_gives_those_bits(rng, name):
    test_the_bits_of_a_plain_eager_call(rng, None, name, translated, strides=False)


def test_an_op_is_a_plain_function():
    assert pickle.loads(pickle.dumps(ops.moe)) is ops.moe
    assert list(inspect.signature(ops.moe).parameters)[:2] == ["x", "topk_ids"]


def test_a_static_program_refuses_a_strided_out(rng):
    def gemm(lhs, lhs_scales, rhs, rhs_scales, out):
        out = strided(out)
        ops.fp8_gemm((lhs, lhs_scales), (rhs, rhs_scales), out)
        return out

    inputs = tensors(*calls(rng)["fp8_gemm"][1], reference.poisoned((M, N)))
    with pytest.raises(ValueError, match="out has shape .* must be contiguous"):
        compiled(Model(gemm), inputs, None)


@pytest.mark.parametrize("run", [eager, compiled])
def test_an_idle_rank_has_no_rows_and_no_indices(rng, run):
    lhs, rhs = random_block_lhs(rng, 0, K), random_block_rhs(rng, EXPERTS, N, K)
    gemm = block_gemm(ops.fp8_grouped_gemm_contiguous)
    assert run(Model(gemm), tensors(*lhs, *rhs, np.int32([])), None).shape == [0, N]


def test_an_empty_optional_tensor_is_not_taken_for_none(rng):
    with pytest.raises(ValueError, match=r"bias has shape \[0\]"):
        ops.addmm(paddle.zeros([0]), paddle.ones([M, K]), paddle.ones([K, N]))


def said_to_be_on(device_type, device_id, values):
    """Host memory under another DLPack device's name, which is all that CPU Paddle can offer."""
    capsule = values.__dlpack__()
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(address + 8)[:] = device_type, device_id
    return paddle.utils.dlpack.from_dlpack(capsule)


def test_a_pinned_tensor_gives_outputs_on_the_cpu(rng):
    x = rng.standard_normal((M, K), np.float32)
    pinned = said_to_be_on(3, 0, x)
    assert pinned.place.is_cuda_pinned_place()
    results = ops.quantize_fp8(pinned)
    assert all(result.place.is_cpu_place() for result in results)
    assert all(map(same_bits, results, reference.quantize_fp8(x)))


def test_a_tensors_gpu_is_selected_before_anything_is_allocated():
    with pytest.raises(ValueError, match="there is no gpu:99"):
        ops.quantize_fp8(said_to_be_on(2, 99, np.ones((M, K), np.float32)))


def inputs_of_the_saved_sample():
    rng = np.random.default_rng(1)
    x, w = rng.standard_normal((M, K), np.float32), rng.standard_normal((K, N), np.float32)
    return x, w, *random_block_rhs(rng, 1, N, K)


def test_a_program_that_release_0_1_saved_still_runs():
    """It calls each of that release's ops, in the order of the references below."""
    x, w, rhs, rhs_scales = inputs = inputs_of_the_saved_sample()
    results = paddle.jit.load(str(ROOT / "tests/samples/program_v1"))(*tensors(*inputs))
    (q, scale), (x_fp8, x_scale) = reference.quantize_int4(w, 64), reference.quantize_fp8(x)
    expected = [
        reference.fp8int4_gemm(x_fp8, q, scale, x_scale=x_scale, groupsize=64, out_scale=0.5),
        reference.fp8_gemm(*reference.quantize_fp8(x, 128), rhs[0], rhs_scales[0]),
        reference.mixed_mm(x, x.T),
        reference.mixed_mm(x.astype(np.float16), q),
        x[[2, 0]],
    ]
    for result, wanted in zip(results, expected, strict=True):
        assert relative_error(array(result), wanted) < reference.ERROR_BOUND["bfloat16"]
