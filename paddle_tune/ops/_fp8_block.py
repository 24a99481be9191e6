"""The block-scaled fp8 GEMMs. Kb = ceil(K/128) and Nb = ceil(N/128)."""

from typing import TypeAlias

from paddle_tune.ops._framework import call, checked
from paddle_tune.ops._paddle import Tensor, paddle, traced_whole

Scaled: TypeAlias = tuple[Tensor, Tensor]  # float8_e4m3fn data and its float32 scales
_DENSE, _CONTIGUOUS, _MASKED = range(3)  # As saved programs hold them.


def fp8_gemm(lhs: Scaled, rhs: Scaled, out: Tensor, *, config: str | None = None) -> None:
    """Writes lhs @ rhs.T into `out`, which is bfloat16 [M,N].

    lhs is ([M,K], [M,Kb]) and rhs is ([N,K], [Nb,Kb]). lhs's scales may have any strides.
    """
    _gemm(_DENSE, lhs, rhs, out, None, 0, config)


def fp8_grouped_gemm_contiguous(
    lhs: Scaled, rhs: Scaled, out: Tensor, m_indices: Tensor, *, config: str | None = None
) -> None:
    """Like `fp8_gemm`, with rhs ([G,N,K], [G,Nb,Kb]) and the expert of each row in `m_indices`.

    An expert's rows start at a multiple of 128. Padding has the index -1 and no defined output.
    """
    _gemm(_CONTIGUOUS, lhs, rhs, out, m_indices, 0, config)


def fp8_grouped_gemm_masked(
    lhs: Scaled,
    rhs: Scaled,
    out: Tensor,
    masked_m: Tensor,
    expected_m: int,
    *,
    config: str | None = None,
) -> None:
    """One `fp8_gemm` an expert, on its first masked_m[g] rows; every operand leads with G.

    `expected_m` is a hint of the usual count. It picks the config and never changes the result.
    """
    _gemm(_MASKED, lhs, rhs, out, masked_m, expected_m, config)


@traced_whole
def _gemm(
    layout: int,
    lhs: Scaled,
    rhs: Scaled,
    out: Tensor,
    routing: Tensor | None,
    expected_m: int,
    config: str | None,
) -> Tensor:
    data, scales = checked.data_and_scales("lhs", lhs)
    rhs = checked.data_and_scales("rhs", rhs)
    if layout != _DENSE:
        checked.tensor("masked_m" if layout == _MASKED else "m_indices", routing)
    shape, strides = [], []
    if paddle.in_dynamic_mode() and not scales.is_contiguous() and 0 not in scales.shape:
        scales, shape, strides = _memory_of(scales), list(scales.shape), scales.strides
    attributes = layout, expected_m, shape, strides
    return call("fp8_block_gemm", data, scales, *rhs, out, routing, *attributes, config)[0]


def _memory_of(strided: Tensor) -> Tensor:
    """A flat view from a tensor's first element to its last, which Paddle does not copy."""
    steps = zip(strided.shape, strided.strides, strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in steps)
    return paddle._C_ops.as_strided(strided, [length], [1], strided.offset)
