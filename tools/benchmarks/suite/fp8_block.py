"""The contenders of the block-scaled fp8 rows."""

from functools import lru_cache
from importlib.util import find_spec
from typing import Any, Literal, cast

import numpy as np
import torch

from paddle_tune import _core
from paddle_tune.store.cell import Cell

from . import timing
from .cases import Case
from .timing import Contender

BLOCK = 128
MASKED_ROWS = 512  # The room of each expert.
Layout = Literal["dense", "contiguous", "masked"]


def _layout(case: Case) -> Layout:
    return cast(Layout, case.variant.split("_")[0])


def _counts(case: Case) -> list[int]:
    """Skewed routing has the same rows in all, in Zipf shares, and an eighth of experts empty."""
    if not case.variant.endswith("_skewed"):
        return [case.m] * case.groups
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, case.groups + 1)
    shares[-case.groups // 8 :] = 0
    counts = rng.multinomial(case.m * case.groups, rng.permutation(shares / shares.sum()))
    return [int(count) for count in counts]


def _padded(count: int) -> int:
    return -(-count // BLOCK) * BLOCK


def _rows(case: Case) -> int:
    if _layout(case) == "contiguous":
        return sum(map(_padded, _counts(case)))
    return MASKED_ROWS if _layout(case) == "masked" else case.m


def _expected_m(case: Case) -> int:
    return 128 if case.variant == "masked_hint128" else case.m


def cell_of(case: Case) -> Cell:
    m = _core.fp8_block_m(_layout(case), _rows(case), case.groups, _expected_m(case))
    return Cell(_core.fp8_block_op(_layout(case), case.groups), _core.bucket(m), case.n, case.k)


@lru_cache(1)
def _weights(groups: int, n: int, k: int) -> list[Any]:
    scales = 0.5 + torch.rand(groups, n // BLOCK, k // BLOCK, device="cuda")
    return timing.copies_of(timing.random_fp8(groups, n, k), scales)


class Trial:
    def __init__(self, case: Case) -> None:
        self.case, self.layout, self.counts = case, _layout(case), _counts(case)
        self.copies = _weights(case.groups, case.n, case.k)
        matrices, rows = [case.groups] if self.layout == "masked" else [], _rows(case)
        self.x = timing.random_fp8(*matrices, rows, case.k)
        # Column-major, which DeepGEMM takes without a copy.
        self.scales = (0.5 + torch.rand(*matrices, case.k // BLOCK, rows, device="cuda")).mT
        self.out = torch.empty(*matrices, rows, case.n, device="cuda", dtype=torch.bfloat16)
        spans = [rows if matrices else _padded(count) for count in self.counts]
        self.starts = np.cumsum([0, *spans])
        routing = self.counts
        if self.layout == "contiguous":
            routing = []
            for expert, count in enumerate(self.counts):
                routing += [expert] * count + [-1] * (_padded(count) - count)
        self.routing = torch.tensor(routing, dtype=torch.int32, device="cuda")

    def _error(self) -> float:
        columns, (weights, weight_scales) = timing.sample(self.case.n), self.copies[0]
        x, scales, out = (each.flatten(0, -2) for each in (self.x, self.scales, self.out))
        results, expected = [], []
        for expert, count in enumerate(self.counts):
            rows = int(self.starts[expert]) + timing.sample(count, 16)
            left = x[rows].double() * scales[rows].repeat_interleave(BLOCK, 1)
            spread = weight_scales[expert, columns // BLOCK].repeat_interleave(BLOCK, 1)
            expected.append(left @ (weights[expert, columns].double() * spread).T)
            results.append(out[rows][:, columns])
        return timing.relative_error(torch.cat(results), torch.cat(expected))

    def _operands(self, copy: int) -> tuple[tuple[Any, Any], tuple[Any, Any], list[Any]]:
        weights, scales = self.copies[copy]
        if self.layout == "dense":
            return (self.x, self.scales), (weights[0], scales[0]), [self.out]
        hint = [_expected_m(self.case)] if self.layout == "masked" else []
        return (self.x, self.scales), (weights, scales), [self.out, self.routing, *hint]

    def ours(self, config: str | None) -> Contender:
        name = "fp8_gemm" if self.layout == "dense" else f"fp8_grouped_gemm_{self.layout}"

        def call(copy: int) -> None:
            lhs, rhs, rest = self._operands(copy)
            getattr(_core, name)(*lhs, *rhs, *rest, config=config, stream=timing.stream())

        return Contender(call, len(self.copies), self._error)

    def peers(self) -> dict[str, Contender]:
        if not find_spec("deep_gemm"):
            return {}
        import deep_gemm

        function = {
            "dense": deep_gemm.fp8_gemm_nt,
            "contiguous": deep_gemm.m_grouped_fp8_gemm_nt_contiguous,
            "masked": deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked,
        }[self.layout]

        def call(copy: int) -> None:
            lhs, rhs, rest = self._operands(copy)
            function(lhs, rhs, *rest)

        return {"deepgemm": Contender(call, len(self.copies), self._error)}

    def time(self, contenders: dict[str, Contender]) -> dict[str, float]:
        return timing.microseconds(contenders)
