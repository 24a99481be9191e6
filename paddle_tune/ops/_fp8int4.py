"""The fp8 x int4 GEMM."""

from typing import Any

from paddle_tune.ops._framework import call
from paddle_tune.ops._paddle import Tensor, traced_whole


@traced_whole
def fp8int4_gemm(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    *,
    zero_points: Tensor | None = None,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    groupsize: int = -1,
    out_scale: float | Tensor = 1.0,
    out_dtype: Any = "bfloat16",
    fast_accum: bool = False,
    config: str | None = None,
) -> Tensor:
    """out_scale * x_scale * (x @ (q * scale + zero_points)) + bias, of shape [...,N].

    x is float8_e4m3fn [...,K], and weight is q as `quantize_int4` or `pack_int4` packed it.
    scale is [N], or [ceil(K/groupsize),N] like zero_points; x_scale has one float32 a token.
    `fast_accum` trades accuracy for speed, per channel. `config` forces one config by its text.
    """
    tensors = x, weight, scale, zero_points, bias, x_scale
    float16_bits = False
    attributes = groupsize, out_dtype, out_scale, fast_accum, float16_bits
    return call("fp8int4_gemm", *tensors, *attributes, config)[0]
