"""The block-scaled fp8 GEMMs, which read strided scales in place."""

from typing import TypeAlias

from paddle_tune.frontend.fp8_block import block_operands
from paddle_tune.ops._framework import call, checked
from paddle_tune.ops._paddle import Tensor, paddle, traced_whole

Scaled: TypeAlias = tuple[Tensor, Tensor]  # float8_e4m3fn data and its float32 scales


@traced_whole
def block_gemm(
    layout: int,
    lhs: Scaled,
    rhs: Scaled,
    out: Tensor,
    routing: Tensor | None,
    expected_m: int,
    config: str | None,
) -> Tensor:
    """Gives `out`, since what `to_static` traces whole must give a tensor."""
    data, scales, *rest = block_operands(checked, layout, lhs, rhs, out, routing)
    shape, strides = [], []
    if paddle.in_dynamic_mode() and not scales.is_contiguous() and 0 not in scales.shape:
        scales, shape, strides = _memory_of(scales), list(scales.shape), scales.strides
    attributes = layout, expected_m, shape, strides
    return call("fp8_block_gemm", data, scales, *rest, *attributes, config)[0]


def _memory_of(strided: Tensor) -> Tensor:
    """A flat view from a tensor's first element to its last, which Paddle does not copy."""
    steps = zip(strided.shape, strided.strides, strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in steps)
    return paddle._C_ops.as_strided(strided, [length], [1], strided.offset)
