"""Quantises a 16-bit model in each scheme, and prints the table of docs/quality.md."""

import argparse
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Linear

from paddle_tune import ops

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "run_checkpoint.py"

Function = Callable[[Tensor], Tensor]


def on_fp8(gemm: Callable[..., Tensor], *weights: object, **options: object) -> Function:
    def layer(x: Tensor) -> Tensor:
        x_fp8, x_scale = ops.quantize_fp8(x)
        return gemm(x_fp8, *weights, x_scale=x_scale, **options).astype("float32")

    return layer


def int4(linear: Linear, groupsize: int, method: str) -> Function:
    weights = ops.quantize_int4(linear.weight.detach(), groupsize, method=method)
    return on_fp8(ops.fp8int4_gemm, *weights, bias=linear.bias, groupsize=groupsize)


def rounded(linear: Linear, method: str) -> Function:
    weights = ops.round_int4(*ops.quantize_int4(linear.weight.detach(), 128, method=method))
    return on_fp8(ops.fp8int4_rounded_gemm, weights, bias=linear.bias)


def mxfp4(linear: Linear) -> Function:
    """Each group's largest weight is scaled to between 4 and 8, and e2m1 clips it at 6."""
    k, n = linear.weight.shape
    groups = linear.weight.numpy().T.reshape(n, k // 32, 32)
    exponents = np.frexp(np.abs(groups).max(-1))[1] - 3
    values = np.ldexp(groups, -exponents[..., None]).clip(-6, 6).reshape(n, k)
    codes = values.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    stored = codes[:, ::2] | codes[:, 1::2] << 4, (exponents + 127).astype(np.uint8)
    weights = ops.pack_mxfp4(*(paddle.to_tensor(np.ascontiguousarray(it)) for it in stored))
    return on_fp8(ops.fp8fp4_gemm, weights, bias=linear.bias)


def both_methods(
    quantize: Callable[..., Function], **options: int
) -> list[Callable[[Linear], Function]]:
    return [partial(quantize, method=it, **options) for it in ("absmax", "mse")]


SCHEMES = {
    "unquantised": [None],
    "per channel": both_methods(int4, groupsize=-1),
    "groups of 128": both_methods(int4, groupsize=128),
    "groups of 128, rounded": both_methods(rounded),
    "groups of 64": both_methods(int4, groupsize=64),
    "groups of 32": both_methods(int4, groupsize=32),
    "MXFP4": [mxfp4],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a dense model that run_checkpoint.py can run")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES, metavar="NAME")
    options = parser.parse_args()
    example = runpy.run_path(str(EXAMPLE))
    text = options.text.read_text("utf-8")
    tokens = example["load_tokenizer"](options.folder).encode(text).ids[: options.tokens + 1]
    print("| weights | absmax | mse |\n|---|---|---|")
    for name in options.schemes:
        models = (example["Model"](options.folder, convert) for convert in SCHEMES[name])
        cells = (f"{model.perplexity(tokens, options.window):.2f}" for model in models)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
