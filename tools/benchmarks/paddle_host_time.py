"""Host time of the smallest eager calls on CPU Paddle, as we make them and through its dispatch."""

import argparse
import time
import timeit


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    import paddle

    from paddle_tune import ops
    from paddle_tune.ops import _paddle

    paddle.set_device("cpu")
    x = paddle.randn([1, 16])
    operands = ops.quantize_fp8(x)[0], *ops.quantize_int4(paddle.randn([16, 16]))
    calls = {
        "fp8int4_gemm": lambda: ops.fp8int4_gemm(*operands),
        "quantize_fp8": lambda: ops.quantize_fp8(x),
    }
    for way, run in ("direct", _paddle._run_custom_op), ("dispatch", paddle._C_ops._run_custom_op):
        _paddle._run_custom_op = run
        for name, call in calls.items():
            seconds = timeit.repeat(call, timer=time.thread_time, repeat=200, number=200)
            print(f"{name}, {way}: {min(seconds) / 200 * 1e6:.1f} µs")


if __name__ == "__main__":
    main()
