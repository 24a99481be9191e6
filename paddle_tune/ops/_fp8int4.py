"""The fp8 x int4 GEMM."""

import math
from typing import Any

from paddle_tune import _core
from paddle_tune.ops import _arguments as checked
from paddle_tune.ops._paddle import Tensor, call, traced_whole
from paddle_tune.ops._tune_mode import may_tune, tune_if_new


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
    return gemm(
        *(x, weight, scale, zero_points, bias, x_scale),
        *(groupsize, out_scale, out_dtype, fast_accum, config),
    )


def gemm(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero_points: Tensor | None,
    bias: Tensor | None,
    x_scale: Tensor | None,
    groupsize: int,
    out_scale: float | Tensor,
    out_dtype: Any,
    fast_accum: bool = False,
    config: str | None = None,
    float16_bits: bool = False,
) -> Tensor:
    """With `float16_bits`, a scale or zero_points that is tagged bfloat16 is read as float16."""
    tensors = (
        checked.tensor("x", x),
        checked.tensor("weight", weight),
        checked.tensor("scale", scale),
        checked.optional_tensor("zero_points", zero_points),
        checked.optional_tensor("bias", bias),
        checked.optional_tensor("x_scale", x_scale),
    )
    groupsize = checked.integer("groupsize", groupsize)
    out_dtype = checked.dtype_name("out_dtype", out_dtype, ("bfloat16", "float16"))
    out_scale = checked.host_float("out_scale", out_scale)
    fast_accum = checked.flag("fast_accum", fast_accum)
    config = checked.config_text(config)
    if may_tune(x, config) and weight.ndim == 2 and x.shape[-1:] == weight.shape[1:]:
        op = _core.fp8int4_op(groupsize, zero_points is not None, fast_accum)
        half_n, k = weight.shape
        tune_if_new(op, math.prod(x.shape[:-1]), 2 * half_n, k, x, out_dtype)
    attributes = (groupsize, out_dtype, out_scale, fast_accum, config, float16_bits)
    return call("paddle_tune_fp8int4_gemm", *tensors, *attributes)[0]
