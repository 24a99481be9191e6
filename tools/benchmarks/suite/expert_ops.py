"""Our side of the expert rows: the two calls, and the cells to tune for them."""

import torch

from paddle_tune import _core
from paddle_tune.store.cell import Cell, parse_key

from . import timing
from .timing import Contender

Weights = tuple[torch.Tensor, ...]  # The stacked weight and its scale.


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
    masked = x.ndim == 3
    _core.fp8int4_grouped_gemm(
        x,
        *weights,
        routing,
        out,
        masked=masked,
        expected_m=expected_m if masked else 0,
        x_scale=x_scale,
        groupsize=groupsize,
        config=config,
        stream=timing.stream(),
    )


def moe(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up: Weights,
    down: Weights,
    out: torch.Tensor,
    *,
    groupsize: int,
    config: str | None,
) -> None:
    """Block-scaled fp8 weights come with groupsize -1."""
    _core.moe(
        x,
        topk_ids,
        topk_weights,
        *gate_up,
        *down,
        out,
        groupsize=groupsize,
        config=config,
        stream=timing.stream(),
    )


def cells_missed_by(contender: Contender) -> list[Cell]:
    """While the table is empty, these are all the cells that its call looks up."""
    _core.reset_counters()
    contender.call(0)
    torch.cuda.synchronize()
    return [cell for key, _ in _core.missed_cells() if (cell := parse_key(key))]
