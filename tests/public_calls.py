"""One call of each public op, for any front end, with what it should give."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import reference
from reference import BFLOAT16, random_block_lhs, random_block_rhs, random_e4m3

from paddle_tune import _core

N, K, EXPERTS = 32, 256, 2
BOUND = reference.ERROR_BOUND["bfloat16"]
CALLS = {}


class Call(NamedTuple):
    function: Callable  # Takes a front end's `ops`, and then the inputs as its tensors.
    inputs: list
    expected: np.ndarray
    decode: Callable = np.asarray  # From the outputs to the values that they stand for.
    bound: float = BOUND

    def is_right(self, front, result):
        values = self.decode(*map(front.array, flat(result)))
        error = reference.relative_error(values, self.expected)
        return values.shape == self.expected.shape and error <= self.bound


def flat(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def _call(make):
    """Registers make(rng, m), where m is the number of tokens if the op has any."""
    CALLS[make.__name__] = make
    return make


def _normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def _int4_experts(rng, n=N, k=K):
    """The operands, and the values [E,K,N] that they stand for."""
    q = np.stack([reference.random_int4(rng, k, n) for _ in range(EXPERTS)])
    scale = _normal(rng, EXPERTS, n) / 64
    return [np.stack([*map(reference.pack_int4, q)]), scale], q * np.float64(scale[:, None])


def _mxfp4(rng, *stack):
    stored = reference.random_mxfp4(rng, *stack, N, K)
    return stored, reference.mxfp4_values(*stored).swapaxes(-1, -2)


def _by_offsets(rng, m, operands, values, function):
    x, first = random_e4m3(rng, (m, K)), m // 3
    expected = np.concatenate([x[:first].astype(float) @ values[0], x[first:] @ values[1]])
    return Call(function, [x, np.int64([0, first, m]), *operands], expected)


def _masked(rng, m, operands, values, function):
    x = random_e4m3(rng, (EXPERTS, m, K))
    return Call(function, [x, np.int32([m, m]), *operands], x.astype(float) @ values)


@_call
def fp8int4_gemm(rng, m):
    def function(ops, x, weight, scale, zero_points, bias, x_scale):
        options = {"zero_points": zero_points, "bias": bias, "x_scale": x_scale}
        return ops.fp8int4_gemm(x, weight, scale, **options, groupsize=64, out_scale=0.5)

    x, q = random_e4m3(rng, (m, K)), reference.random_int4(rng, K, N)
    rest = [_normal(rng, 4, N), _normal(rng, 4, N), _normal(rng, N), _normal(rng, m)]
    options = dict(zip(["scale", "zero_points", "bias", "x_scale"], rest, strict=True))
    expected = reference.fp8int4_gemm(x, q, **options, groupsize=64, out_scale=0.5)
    return Call(function, [x, reference.pack_int4(q), *rest], expected)


@_call
def fp8int4_grouped_gemm(rng, m):
    def function(ops, x, offsets, *w):
        return ops.fp8int4_grouped_gemm(x, *w, offsets)

    return _by_offsets(rng, m, *_int4_experts(rng), function)


@_call
def fp8int4_grouped_gemm_masked(rng, m):
    def function(ops, x, counts, *w):
        return ops.fp8int4_grouped_gemm_masked(x, *w, counts, x.shape[1], out_dtype="float16")

    return _masked(rng, m, *_int4_experts(rng), function)


def _groups_to_round(rng):
    q, scale = reference.random_int4(rng, K, N), reference.random_group_scales(rng, K, N)
    return [reference.pack_int4(q), scale], reference.round_int4(q, scale)


@_call
def fp8int4_rounded_gemm(rng, m):
    def function(ops, x, bias, x_scale, *w):
        return ops.fp8int4_rounded_gemm(x, w, bias=bias, x_scale=x_scale)

    x, bias, x_scale = random_e4m3(rng, (m, K)), _normal(rng, N), _normal(rng, m)
    exact, values = _groups_to_round(rng)
    w = _core.OPS["round_int4"].apply(exact, np.empty)
    expected = x.astype(float) @ values * x_scale[:, None] + bias
    return Call(function, [x, bias, x_scale, *w], expected, bound=reference.FAST_BOUND)


def _packed_mxfp4(rng, *stack):
    stored, values = _mxfp4(rng, *stack)
    return _core.OPS["pack_mxfp4"].apply([*stored, False], np.empty), values


@_call
def fp8fp4_gemm(rng, m):
    x, (w, values) = random_e4m3(rng, (m, K)), _packed_mxfp4(rng)
    return Call(lambda ops, x, *w: ops.fp8fp4_gemm(x, w), [x, *w], x.astype(float) @ values)


@_call
def fp8fp4_grouped_gemm(rng, m):
    def function(ops, x, offsets, *w):
        return ops.fp8fp4_grouped_gemm(x, w, offsets)

    return _by_offsets(rng, m, *_packed_mxfp4(rng, EXPERTS), function)


@_call
def fp8fp4_grouped_gemm_masked(rng, m):
    def function(ops, x, counts, *w):
        return ops.fp8fp4_grouped_gemm_masked(x, w, counts, x.shape[1])

    return _masked(rng, m, *_packed_mxfp4(rng, EXPERTS), function)


def _block_gemm(name, lhs, rhs, expected, routing=(), hints=()):
    def function(ops, lhs, lhs_scales, rhs, rhs_scales, poison, *routing):
        out = poison.contiguous().clone()
        getattr(ops, name)((lhs, lhs_scales), (rhs, rhs_scales), out, *routing, *hints)
        return out

    return Call(function, [*lhs, *rhs, reference.poisoned(expected.shape), *routing], expected)


@_call
def fp8_gemm(rng, m):
    lhs, rhs = random_block_lhs(rng, m, K), random_block_rhs(rng, N, K)
    return _block_gemm("fp8_gemm", lhs, rhs, reference.fp8_gemm(*lhs, *rhs))


@_call
def fp8_grouped_gemm_contiguous(rng, m):
    lhs, rhs = random_block_lhs(rng, 128 + m, K), random_block_rhs(rng, EXPERTS, N, K)
    each = [reference.fp8_gemm(*lhs, *expert) for expert in zip(*rhs, strict=True)]
    expected, indices = np.vstack([each[1][:128], each[0][128:]]), np.int32([1] * 128 + [0] * m)
    return _block_gemm("fp8_grouped_gemm_contiguous", lhs, rhs, expected, [indices])


@_call
def fp8_grouped_gemm_masked(rng, m):
    lhs, rhs = random_block_lhs(rng, EXPERTS, m, K), random_block_rhs(rng, EXPERTS, N, K)
    expected = np.stack([reference.fp8_gemm(*expert) for expert in zip(*lhs, *rhs, strict=True)])
    return _block_gemm("fp8_grouped_gemm_masked", lhs, rhs, expected, [np.int32([m, m])], [4])


@_call
def moe(rng, m):
    def function(ops, x, ids, weights, *parts):
        options = {"down_bias": parts[4], "activation": ops.Swiglu(1.702, 7, 1)}
        return ops.moe(x, ids, weights, parts[:2], parts[2:4], **options)

    def in_fp8(values):
        return reference.dequantize_fp8(*reference.quantize_fp8(values))

    x, ids = _normal(rng, m, K, dtype=BFLOAT16), rng.integers(-1, EXPERTS + 1, (m, 2))
    ids[:1] = 0, 1
    weights, bias = _normal(rng, m, 2), _normal(rng, EXPERTS, K) / 8
    (gate_up, first), (down, second) = _int4_experts(rng, 2 * N, K), _int4_experts(rng, K, N)
    expected = np.zeros((m, K))
    for expert in range(EXPERTS):
        hidden = reference.swiglu((in_fp8(x) @ first[expert]).astype(BFLOAT16), 1.702, 7, 1)
        share = np.where(ids == expert, weights, 0).sum(axis=1, keepdims=True)
        expected += share * (in_fp8(hidden) @ second[expert] + bias[expert])
    # A sum that rounds the other way moves an fp8 value by a whole step.
    return Call(function, [x, ids, weights, *gate_up, *down, bias], expected, bound=0.02)


@_call
def matmul(rng, m):
    a, b = _normal(rng, m, K, dtype=BFLOAT16), _normal(rng, N, K, dtype=BFLOAT16)
    return Call(lambda ops, a, b: ops.matmul(a, b.T), [a, b], reference.mixed_mm(a, b.T))


@_call
def addmm(rng, m):
    bias, a, b = _normal(rng, m, N), _normal(rng, m, K), _normal(rng, K, N)
    expected = reference.mixed_mm(a, b) + bias
    return Call(lambda ops, *inputs: ops.addmm(*inputs), [bias, a, b], expected, bound=5e-6)


@_call
def mixed_mm(rng, m):
    inputs = [_normal(rng, m, K, dtype=BFLOAT16), reference.random_int4(rng, K, N), _normal(rng, N)]
    return Call(lambda ops, *inputs: ops.mixed_mm(*inputs), inputs, reference.mixed_mm(*inputs))


@_call
def gather_rows(rng, m):
    x, index = _normal(rng, 7, N), rng.integers(7, size=(m, 2))
    return Call(lambda ops, *inputs: ops.gather_rows(*inputs), [x, index], x[index], bound=0)


@_call
def quantize_fp8(rng, m):
    x, decode = _normal(rng, m, K + 16), reference.dequantize_fp8
    expected = decode(*reference.quantize_fp8(x, 128))
    return Call(lambda ops, x: ops.quantize_fp8(x, 128), [x], expected, decode)


@_call
def swiglu_fp8(rng, m):
    x, decode = _normal(rng, m, K), reference.dequantize_fp8
    return Call(lambda ops, x: ops.swiglu_fp8(x), [x], reference.swiglu(x), decode, 0.04)


@_call
def quantize_fp8_blocks(rng, _):
    w, decode = _normal(rng, EXPERTS, 144, K + 16), reference.dequantize_fp8_blocks
    return Call(lambda ops, w: ops.quantize_fp8_blocks(w), [w], np.float64(w), decode, 0.04)


@_call
def quantize_int4(rng, _):
    def joined(weight, scale):
        return np.append(weight, np.float64(scale))

    w = _normal(rng, K + 16, N)
    q, scale = reference.quantize_int4(w, 128)
    expected = joined(reference.pack_int4(q), scale)
    return Call(lambda ops, w: ops.quantize_int4(w, 128), [w], expected, joined, 0)


@_call
def quantize_int4_mse(rng, _):
    def decode(weight, scale):
        (q,) = _core.OPS["unpack_int4"].apply([weight], np.empty)
        return q * reference.per_weight(scale, K, 128)

    w = _normal(rng, K, N)  # The method "absmax" leaves an error of 0.117.
    return Call(lambda ops, w: ops.quantize_int4(w, 128, method="mse"), [w], w, decode, 0.11)


@_call
def pack_int4(rng, _):
    q = reference.random_int4(rng, K, N)
    return Call(lambda ops, q: ops.pack_int4(q), [q], reference.pack_int4(q), bound=0)


@_call
def unpack_int4(rng, _):
    q = reference.random_int4(rng, K, N)
    return Call(lambda ops, it: ops.unpack_int4(it), [reference.pack_int4(q)], q, bound=0)


@_call
def shard_int4(rng, _):
    q = reference.random_int4(rng, K, N)
    whole, half = reference.pack_int4(q), reference.pack_int4(q[K // 2 :])
    return Call(lambda ops, it: ops.shard_int4(it, "k", 2, 1), [whole], half, bound=0)


@_call
def round_int4(rng, _):
    exact, values = _groups_to_round(rng)
    return Call(lambda ops, *it: ops.round_int4(*it), exact, values, reference.unpack_rounded, 0)


@_call
def pack_mxfp4(rng, _):
    stored, values = _mxfp4(rng)
    return Call(lambda ops, *it: ops.pack_mxfp4(*it), stored, values.T, reference.unpack_mxfp4, 0)


ON_WEIGHTS = {name for name in CALLS if name.endswith(("_int4", "_mxfp4", "_blocks", "_mse"))}
ON_TOKENS = sorted(set(CALLS) - ON_WEIGHTS)
