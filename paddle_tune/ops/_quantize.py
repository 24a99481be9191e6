"""Quantising weights to int4 and activations to fp8."""

import warnings
from typing import Any

from paddle_tune.ops._framework import call
from paddle_tune.ops._paddle import Tensor, traced_whole

_SMALLEST_NORMAL_FLOAT16 = 2.0**-14


@traced_whole
def quantize_int4(
    w: Tensor, groupsize: int = -1, scale_dtype: Any = "float16"
) -> tuple[Tensor, Tensor]:
    """Float weights [K,N] to packed weights (int8 [N/2,K]) and their scale.

    The scale is absmax / 7: [N] per channel, or [ceil(K/groupsize),N] for a groupsize of 32, 64
    or 128. The work is done on the host, and the results are on the device of `w`.
    """
    weight, scale = call("quantize_int4", w, scale_dtype, groupsize)
    return weight, scale


def quantize_with_float16_scales(w: Tensor, groupsize: int) -> tuple[Tensor, Tensor]:
    """For callers who have no other scale_dtype. A trained layer may have a few dead channels."""
    try:
        return quantize_int4(w, groupsize)
    except ValueError as error:
        if "underflows" not in str(error):
            raise
        weight, scale = quantize_int4(w, groupsize, "float32")
        if scale.max() < _SMALLEST_NORMAL_FLOAT16:
            raise ValueError(
                "the weights are too small for float16 scales; scale them up"
            ) from None
    warnings.warn("some weights below 3e-6 underflow float16 scales, and may be lost", stacklevel=3)
    return weight, scale.astype("float16")


@traced_whole
def pack_int4(q: Tensor) -> Tensor:
    """Weights that are already quantised (int8 [K,N], -8 to 7) to packed ones (int8 [N/2,K])."""
    return call("pack_int4", q)[0]


@traced_whole
def unpack_int4(weight: Tensor) -> Tensor:
    """The inverse of `pack_int4`."""
    return call("unpack_int4", weight)[0]


@traced_whole
def quantize_fp8(x: Tensor, groupsize: int = -1) -> tuple[Tensor, Tensor]:
    """Activations [...,K] to float8_e4m3fn and float32 scales of absmax / 448.

    The scales are [...] per token, or [...,ceil(K/128)] for a groupsize of 128.
    """
    out, scales = call("quantize_fp8", x, groupsize)
    return out, scales
