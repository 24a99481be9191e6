"""The block-scaled fp8 GEMMs. Kb = ceil(K/128) and Nb = ceil(N/128)."""

from typing import Any, TypeAlias

from paddle_tune.ops._framework import call, checked
from paddle_tune.ops._paddle import Tensor, paddle, traced_whole

Scaled: TypeAlias = tuple[Tensor, Tensor]  # float8_e4m3fn data and its float32 scales


def fp8_gemm(lhs: Scaled, rhs: Scaled, out: Tensor, *, config: str | None = None) -> None:
    """Writes lhs @ rhs.T into `out`, which is bfloat16 [M,N].

    lhs is ([M,K], [M,Kb]) and rhs is ([N,K], [Nb,Kb]). lhs's scales may have any strides.
    """
    _gemm("fp8_gemm", lhs, rhs, config, out)


def fp8_grouped_gemm_contiguous(
    lhs: Scaled, rhs: Scaled, out: Tensor, m_indices: Tensor, *, config: str | None = None
) -> None:
    """Like `fp8_gemm`, with rhs ([G,N,K], [G,Nb,Kb]) and the expert of each row in `m_indices`.

    An expert's rows start at a multiple of 128. Padding has the index -1 and no defined output.
    """
    _gemm("fp8_grouped_gemm_contiguous", lhs, rhs, config, out, m_indices)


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
    _gemm("fp8_grouped_gemm_masked", lhs, rhs, config, out, masked_m, expected_m)


@traced_whole
def _gemm(op: str, lhs: Scaled, rhs: Scaled, config: str | None, *out_and_routing: Any) -> Tensor:
    data, scales = checked.data_and_scales("lhs", lhs)
    rhs = checked.data_and_scales("rhs", rhs)
    shape, strides = [], []
    if paddle.in_dynamic_mode() and not scales.is_contiguous() and 0 not in scales.shape:
        scales, shape, strides = _memory_of(scales), list(scales.shape), scales.strides
    return call(op, data, scales, *rhs, *out_and_routing, shape, strides, config)[0]


def _memory_of(strided: Tensor) -> Tensor:
    """A flat view from a tensor's first element to its last, which Paddle does not copy."""
    steps = zip(strided.shape, strided.strides, strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in steps)
    return paddle._C_ops.as_strided(strided, [length], [1], strided.offset)
