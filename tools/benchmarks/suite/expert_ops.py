"""Our side of the expert rows: the two calls, and the cells to tune for them."""

import torch

from paddle_tune import _core
from paddle_tune.store.cell import Cell, parse_key

from . import timing
from .timing import Contender

Weights = tuple[
    torch.Tensor, ...
]  # The stacked weight, its table offsets if it is MXFP4, and its scale.


def grouped_gemm(
    x: torch.Tensor,
    x_scale: torch.Tensor,
    weights: Weights,
    routing: torch.Tensor,
    out: torch.Tensor,
    *,
    expected_m: int,
    groupsize: int,
    config: str | None,
) -> None:
    """x is [R,K] with offsets [E+1], or [E,P,K] with counts. x_scale has x's leading sizes."""
    options = {"x_scale": x_scale, "config": config, "stream": timing.stream()}
    if len(weights) == 3:
        _core.fp8fp4_grouped_gemm(x, *weights, routing, out, **options)
    elif x.ndim == 3:
        _core.fp8int4_grouped_gemm_masked(
            x, *weights, routing, out, groupsize=groupsize, expected_m=expected_m, **options
        )
    else:
        _core.fp8int4_grouped_gemm(x, *weights, routing, out, groupsize=groupsize, **options)


def moe(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up: Weights,
    down: Weights,
    out: torch.Tensor,
    *,
    groupsize: int,
    workspace: torch.Tensor,
) -> None:
    """Only int4 weights have a groupsize other than -1."""
    is_mxfp4 = len(gate_up) == 3
    _core.moe(
        x,
        topk_ids,
        topk_weights,
        gate_up[0],
        gate_up[-1],
        down[0],
        down[-1],
        out,
        gate_up_table_offsets=gate_up[1] if is_mxfp4 else None,
        down_table_offsets=down[1] if is_mxfp4 else None,
        groupsize=groupsize,
        workspace=workspace,
        stream=timing.stream(),
    )


def cells_missed_by(contender: Contender) -> list[Cell]:
    """While the table is empty, these are all the cells that its call looks up."""
    _core.reset_counters()
    contender.call(0)
    torch.cuda.synchronize()
    return [cell for key, _ in _core.missed_cells() if (cell := parse_key(key))]
