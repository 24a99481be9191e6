"""The block-scaled fp8 GEMMs. Kb = ceil(K/128) and Nb = ceil(N/128)."""

from typing import Literal, TypeAlias

from paddle_tune import _core
from paddle_tune.ops import _arguments as checked
from paddle_tune.ops._paddle import Tensor, call, paddle, traced_whole
from paddle_tune.ops._tune_mode import may_tune, tune_if_new

Scaled: TypeAlias = tuple[Tensor, Tensor]  # float8_e4m3fn data and its float32 scales
_Layout: TypeAlias = Literal["dense", "contiguous", "masked"]
_LAYOUT_CODES = {"dense": 0, "contiguous": 1, "masked": 2}  # fp8_block::Layout


def fp8_gemm(lhs: Scaled, rhs: Scaled, out: Tensor, *, config: str | None = None) -> None:
    """Writes lhs @ rhs.T into `out`, which is bfloat16 [M,N].

    lhs is ([M,K], [M,Kb]) and rhs is ([N,K], [Nb,Kb]). lhs's scales may have any strides.
    """
    _gemm("dense", lhs, rhs, out, None, 0, config)


def fp8_grouped_gemm_contiguous(
    lhs: Scaled, rhs: Scaled, out: Tensor, m_indices: Tensor, *, config: str | None = None
) -> None:
    """Like `fp8_gemm`, with rhs ([G,N,K], [G,Nb,Kb]) and the expert of each row in `m_indices`.

    An expert's rows start at a multiple of 128. Padding has the index -1 and no defined output.
    """
    _gemm("contiguous", lhs, rhs, out, m_indices, 0, config)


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
    _gemm("masked", lhs, rhs, out, masked_m, expected_m, config)


@traced_whole
def _gemm(
    layout: _Layout,
    lhs: Scaled,
    rhs: Scaled,
    out: Tensor,
    routing: Tensor | None,
    expected_m: int,
    config: str | None,
) -> Tensor:
    lhs_data, lhs_scales = checked.data_and_scales("lhs", lhs)
    rhs_data, rhs_scales = checked.data_and_scales("rhs", rhs)
    checked.tensor("out", out)
    if layout != "dense":
        checked.tensor("masked_m" if layout == "masked" else "m_indices", routing)
    expected_m = checked.integer("expected_m", expected_m)
    config = checked.config_text(config)
    scales_shape, scales_strides = [], []
    if paddle.in_dynamic_mode():
        if not out.is_contiguous() and 0 not in out.shape:  # Paddle would hand the op a copy.
            raise ValueError(
                f"out must be contiguous, but has strides {out.strides} for shape {list(out.shape)}"
            )
        if not lhs_scales.is_contiguous() and 0 not in lhs_scales.shape:
            scales_shape, scales_strides = list(lhs_scales.shape), lhs_scales.strides
            lhs_scales = _memory_of(lhs_scales)
    if may_tune(lhs_data, config):
        _tune(layout, lhs_data, rhs_data, expected_m)
    return call(
        "paddle_tune_fp8_block_gemm",
        *(lhs_data, lhs_scales, rhs_data, rhs_scales, out, routing),
        *(_LAYOUT_CODES[layout], expected_m, config, scales_shape, scales_strides),
    )[0]


def _memory_of(strided: Tensor) -> Tensor:
    """A flat view from a tensor's first element to its last, which Paddle does not copy."""
    steps = zip(strided.shape, strided.strides, strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in steps)
    return paddle._C_ops.as_strided(strided, [length], [1], strided.offset)


def _tune(layout: _Layout, lhs: Tensor, rhs: Tensor, expected_m: int) -> None:
    if lhs.ndim < 2 or rhs.ndim != (2 if layout == "dense" else 3) or 0 in rhs.shape:
        return  # The op says what is wrong.
    groups = 1 if layout == "dense" else rhs.shape[0]
    m = _core.fp8_block_m(layout, lhs.shape[-2], groups, expected_m)
    tune_if_new(_core.fp8_block_op(layout, groups), m, rhs.shape[-2], rhs.shape[-1], lhs)
