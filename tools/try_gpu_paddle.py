"""Tries every Paddle op on GPU Paddle: eagerly, on a side stream, and in a CUDA graph.

Each result is held against the same op on the CPU. It takes a few seconds; please report what it
prints, since the project's own machines have no GPU Paddle.
"""

import argparse
import sys
from collections.abc import Callable

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_tune import ops
from paddle_tune.nn import W4A8MoE

M, N, K, EXPERTS = 256, 384, 512, 2
BOUND = 2e-2  # The two devices may round an activation to different fp8 values.

Layer = Callable[[paddle.Tensor], paddle.Tensor]  # From float32 [M,K].
Values = NDArray[np.float32]


def normal(seed: int, *shape: int) -> Values:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def layers() -> dict[str, Layer]:
    """On the current device."""
    w = paddle.to_tensor(normal(1, K, N))
    half, bias = w.astype("bfloat16"), paddle.to_tensor(normal(2, N)).astype("bfloat16")
    int8 = paddle.to_tensor((20 * normal(3, N, K)).astype(np.int8))
    channel, grouped = ops.quantize_int4(w), ops.quantize_int4(w, 128)
    experts = ops.quantize_fp8(paddle.to_tensor(normal(4, EXPERTS, N, K)))[0]
    expert_scales = paddle.to_tensor(np.abs(normal(5, EXPERTS, N // 128, K // 128)))
    first_expert = ops.quantize_fp8(paddle.to_tensor(normal(6, N, K)))[0], expert_scales[0].clone()
    rows = M // EXPERTS
    m_indices = paddle.to_tensor(np.repeat(np.arange(EXPERTS, dtype=np.int32), rows))
    counts = paddle.to_tensor(np.full(EXPERTS, rows, np.int32))
    index = paddle.to_tensor(np.arange(M)[::-3].copy())

    def int4(x: paddle.Tensor, weights: tuple[paddle.Tensor, ...], **options: object) -> object:
        data, x_scale = ops.quantize_fp8(x)
        return ops.fp8int4_gemm(data, *weights, x_scale=x_scale, bias=bias, **options)

    def block(op: Callable[..., None], x: paddle.Tensor, rhs: object, *rest: object) -> object:
        out = paddle.zeros([*x.shape[:-1], N], "bfloat16")
        op(ops.quantize_fp8(x, 128), rhs, out, *rest)
        return out

    rhs = experts, expert_scales
    return {
        "fp8int4_gemm": lambda x: int4(x, channel),
        "fp8int4_gemm, zero points": lambda x: int4(
            x, grouped, groupsize=128, zero_points=grouped[1]
        ),
        "fp8_gemm": lambda x: block(ops.fp8_gemm, x, first_expert),
        "contiguous": lambda x: block(ops.fp8_grouped_gemm_contiguous, x, rhs, m_indices),
        "masked": lambda x: block(
            ops.fp8_grouped_gemm_masked, x.reshape([EXPERTS, rows, K]), rhs, counts, rows
        ),
        "matmul": lambda x: ops.matmul(x, w),
        "addmm": lambda x: ops.addmm(bias, x.astype("bfloat16"), half),
        "mixed_mm": lambda x: ops.mixed_mm(x.astype("bfloat16"), int8.T, bias),
        "gather_rows": lambda x: ops.gather_rows(x, index),
    } | expert_layers()


def expert_layers() -> dict[str, Layer]:
    """4-bit experts, rounded int4, MXFP4 and the MoE layer, on the current device."""
    rng, rows = np.random.default_rng(7), M // EXPERTS
    offsets = paddle.to_tensor(np.array([0, 3, M]))
    counts = paddle.to_tensor(np.full(EXPERTS, rows, np.int32))
    ids = paddle.to_tensor(rng.integers(-1, EXPERTS + 1, (M, 2)))
    routing = ids, paddle.to_tensor(normal(8, M, 2))

    def int4(n: int, k: int) -> tuple[paddle.Tensor, ...]:
        return ops.quantize_int4(paddle.to_tensor(normal(n, EXPERTS, k, n) / k**0.5), 128)

    def fp8(n: int, k: int) -> tuple[paddle.Tensor, ...]:
        return ops.quantize_fp8_blocks(paddle.to_tensor(normal(n, EXPERTS, n, k) / k**0.5))

    def mxfp4(n: int, k: int, stack: tuple[int, ...] = (EXPERTS,)) -> tuple[paddle.Tensor, ...]:
        codes = rng.integers(0, 256, (*stack, n, k // 2), np.uint8)
        exponents = rng.integers(119, 123, (*stack, n, k // 32), np.uint8)
        return ops.pack_mxfp4(paddle.to_tensor(codes), paddle.to_tensor(exponents))

    def gemm(op: Callable[..., paddle.Tensor], *operands: object, **options: object) -> Layer:
        def layer(x: paddle.Tensor) -> paddle.Tensor:
            is_masked = op.__name__.endswith("masked")
            data, x_scale = ops.quantize_fp8(x.reshape([EXPERTS, rows, K]) if is_masked else x)
            return op(data, *operands, x_scale=x_scale, **options)

        return layer

    def moe(make: Callable[[int, int], tuple[paddle.Tensor, ...]], **options: object) -> Layer:
        weights = make(2 * N, K), make(K, N)
        return lambda x: ops.moe(x.astype("bfloat16"), *routing, *weights, **options)

    def rotated_moe() -> Layer:
        layer = W4A8MoE(EXPERTS, K, N, groupsize=128, hadamard_block_size=32)
        layer.gate_up_weight, layer.gate_up_scale = int4(2 * N, K)
        layer.down_weight, layer.down_scale = int4(K, N)
        return lambda x: layer(x, *routing)

    def swiglu(x: paddle.Tensor) -> paddle.Tensor:
        data, scales = ops.swiglu_fp8(x)
        return data.astype("float32") * scales.unsqueeze(-1)

    weight, scale = int4(N, K)
    half = ops.shard_int4(weight, "n", 2, 1), scale[..., N // 2 :].clone()
    return {
        "fp8int4_grouped_gemm": gemm(ops.fp8int4_grouped_gemm, *half, offsets, groupsize=128),
        "fp8int4_grouped_gemm_masked": gemm(
            ops.fp8int4_grouped_gemm_masked, weight, scale, counts, rows, groupsize=128
        ),
        "fp8int4_rounded_gemm": gemm(ops.fp8int4_rounded_gemm, ops.round_int4(weight[0], scale[0])),
        "fp8fp4_gemm": gemm(ops.fp8fp4_gemm, mxfp4(N, K, ())),
        "fp8fp4_grouped_gemm": gemm(ops.fp8fp4_grouped_gemm, mxfp4(N, K), offsets),
        "fp8fp4_grouped_gemm_masked": gemm(
            ops.fp8fp4_grouped_gemm_masked, mxfp4(N, K), counts, rows
        ),
        "swiglu_fp8": swiglu,
        "moe, int4": moe(int4, groupsize=128),
        "moe, fp8": moe(fp8),
        "moe, MXFP4": moe(mxfp4, activation=ops.Swiglu(1.702, 7.0, 1.0)),
        "W4A8MoE, with a Hadamard step": rotated_moe(),
    }


def eagerly(layer: Layer, x: Values) -> paddle.Tensor:
    return layer(paddle.to_tensor(x))


def on_a_side_stream(layer: Layer, x: Values) -> paddle.Tensor:
    source, ballast = paddle.to_tensor(-x), paddle.ones([8192, 8192])
    paddle.device.synchronize()
    with paddle.device.stream_guard(paddle.device.Stream()):
        # An op on any other stream would read its input before this long product has made it.
        out = layer(source * ((ballast @ ballast).mean() / -8192))
        paddle.device.synchronize()
    return out


def in_a_graph(layer: Layer, x: Values) -> paddle.Tensor:
    from paddle.device.cuda.graphs import CUDAGraph

    source, graph = paddle.to_tensor(-x), CUDAGraph()
    paddle.device.synchronize()
    graph.capture_begin()
    try:
        out = layer(source)
    finally:
        graph.capture_end()
    source.scale_(-1.0)
    graph.replay()
    paddle.device.synchronize()
    result = out.cpu()
    graph.reset()
    return result


def values_of(tensor: paddle.Tensor) -> Values:
    return tensor.astype("float32").numpy()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="gpu:0", help="cpu tries only this script itself")
    device, x = parser.parse_args().device, normal(0, M, K)
    if device != "cpu" and not paddle.device.cuda.device_count():
        parser.exit(
            1, "this Paddle sees no GPU; install paddlepaddle-gpu, then `paddle-tune build`\n"
        )
    paddle.set_device("cpu")
    expected = {name: values_of(eagerly(layer, x)) for name, layer in layers().items()}
    paddle.set_device(device)
    ways, failures = [eagerly] if device == "cpu" else [eagerly, on_a_side_stream, in_a_graph], 0
    for name, layer in layers().items():
        for way in ways:
            try:
                difference = values_of(way(layer, x)) - expected[name]
                error = np.linalg.norm(difference) / np.linalg.norm(expected[name])
                verdict = "ok" if error <= BOUND else f"WRONG, by {error:.1e}"
            except (OSError, RuntimeError, TypeError, ValueError) as refusal:
                verdict = f"FAILED: {refusal}"
            failures += verdict != "ok"
            print(f"{name}, {way.__name__.replace('_', ' ')}: {verdict}", flush=True)
    print(f"Paddle {paddle.__version__} on {device}: {failures} failures")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
