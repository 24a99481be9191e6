"""The contenders of the dense MLP's rows: our whole layer, and parts of it."""

import math
from collections.abc import Callable
from functools import cache

import torch

from paddle_tune.store.cell import Cell
from paddle_tune.torch import ops

from .. import expert_ops, timing
from ..cases import Case
from ..timing import Contender, Settings
from ..trial import BaseTrial, Peers
from . import reference
from .layers import Ours, Tensor, Weights, unit_weights

CHECKED_ROWS = 16


@cache
def _layer(hidden: int, intermediate: int) -> tuple[Weights, Ours]:
    weights = {
        "gate_up": unit_weights(1, 2 * intermediate, hidden),
        "down": unit_weights(1, hidden, intermediate),
    }
    size = sum(each.packed.nbytes for each in weights.values())
    return weights, Ours(weights, math.ceil(timing.cold_bytes() / size))


class Trial(BaseTrial):
    def __init__(self, case: Case) -> None:
        weights, self.layer = _layer(case.k, case.n)
        self.x = torch.randn(case.m, case.k, device="cuda", dtype=torch.bfloat16)
        self.rows = timing.sample(case.m, CHECKED_ROWS)
        self.expected = reference.mlp(weights, self.x[self.rows])

    @staticmethod
    def cells(case: Case) -> list[Cell]:
        return expert_ops.cells_missed_by(Trial(case).ours(None))

    def _contender(self, call: Callable[[int], Tensor]) -> Contender:
        def error(out: Tensor) -> float:
            return timing.relative_error(out[self.rows], self.expected)

        return timing.returning(call, len(self.layer.copies["down"]), error, reference.ERROR_BOUND)

    def ours(self, config: str | None) -> Contender:
        return self._contender(lambda copy: self.layer.mlp(copy, self.x))

    def _from_fp8(self) -> Settings:
        layer, x = self.layer, ops.quantize_fp8(self.x)
        return {"": self._contender(lambda i: layer.down(i, layer.gemm("gate_up", i, *x)))}

    def _gemms(self) -> Settings:
        layer, x = self.layer, ops.quantize_fp8(self.x)
        hidden = ops.swiglu_fp8(layer.gemm("gate_up", 0, *x))

        def call(copy: int) -> Tensor:
            gate_up = layer.gemm("gate_up", copy, *x)
            out = layer.gemm("down", copy, *hidden)
            del gate_up  # Only now, so that the two GEMMs write to separate memory.
            return out

        return {"": self._contender(call)}

    def peers(self) -> Peers:
        return {"paddle_tune_from_fp8": self._from_fp8, "paddle_tune_gemms": self._gemms}
