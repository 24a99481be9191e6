"""The contenders of the dense fp8 x int4 and fp8 x MXFP4 rows."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import chain, zip_longest
from typing import Any

import torch

from paddle_tune import _core
from paddle_tune.store.cell import Cell

from . import timing
from .cases import BETWEEN_VARIANTS, Case
from .int4_weights import Int4Weights, rounded_values
from .mxfp4_weights import weights_of
from .our_ops import ops
from .timing import Contender, Settings
from .trial import BaseTrial, Peers

SCREENED, FINALISTS = 32, 3  # Configs, in the search for the best at one M.


@lru_cache(1)
def _zero_points(weights: Int4Weights) -> list[torch.Tensor]:
    zero_points = 0.05 * torch.randn_like(weights.scale[0])
    return [zero_points.clone() for _ in weights.copies]


@lru_cache(1)
def _rounded_copies(weights: Int4Weights) -> list[Any]:
    return timing.copies_of(*ops.round_int4(weights.packed[0], weights.scale[0]))


@lru_cache(1)
def _fp8_weights(n: int, k: int) -> list[Any]:
    return timing.copies_of(timing.random_fp8(n, k))


class Trial(BaseTrial):
    def __init__(self, case: Case) -> None:
        self.case, self.weights = case, weights_of(case, case.n, case.k)
        self.x = timing.random_fp8(case.m, case.k)
        self.out = torch.empty(case.m, case.n, device="cuda", dtype=torch.bfloat16)
        self.x_scale = torch.ones(case.m, device="cuda")
        self.rows, self.columns = timing.sample(case.m), timing.sample(case.n)
        self.sampled = self.weights.values(0, self.columns)
        self.fast, self.zeros = case.variant == "channel_fast", case.variant == "g128_zeros"
        if case.variant == "channel_interleaved":
            hidden = torch.zeros(case.m, case.k, device="cuda", dtype=torch.bfloat16).add_(1)
            self.between = lambda: hidden.add_(1)

    @staticmethod
    def cells(case: Case) -> list[Cell]:
        zeros, fast = case.variant == "g128_zeros", case.variant == "channel_fast"
        op = _core.fp8fp4_op() if case.has_mxfp4 else _core.fp8int4_op(case.groupsize, zeros, fast)
        op = _core.fp8int4_rounded_op() if case.is_rounded else op
        return [Cell(op, _core.bucket(case.m), case.n, case.k)]

    def _error(self, out: torch.Tensor, sampled: torch.Tensor) -> float:
        expected = self.x[self.rows].double() @ sampled.double().T
        return timing.relative_error(out[self.rows][:, self.columns], expected)

    def _peer(self, call: Callable[[int], object], copies: int, sampled: torch.Tensor) -> Contender:
        error = partial(self._error, self.out, sampled)
        return Contender(call, copies, error, timing.FAST_ERROR_BOUND, (self.out,))

    def _rounded(self, config: str | None) -> Contender:
        copies = _rounded_copies(self.weights)

        def call(copy: int) -> torch.Tensor:
            w = copies[copy]
            return ops.fp8int4_rounded_gemm(self.x, w, x_scale=self.x_scale, config=config)

        error = partial(self._error, sampled=rounded_values(self.sampled))
        return timing.returning(call, len(copies), error, timing.FAST_ERROR_BOUND)

    def ours(self, config: str | None) -> Contender:
        if self.case.is_rounded:
            return self._rounded(config)
        copies = [tuple(stack[0] for stack in copy) for copy in self.weights.copies]
        zero_points = _zero_points(self.weights) if self.zeros else None

        def call(copy: int) -> torch.Tensor:
            if self.case.has_mxfp4:
                return ops.fp8fp4_gemm(self.x, copies[copy], x_scale=self.x_scale, config=config)
            return ops.fp8int4_gemm(
                self.x,
                *copies[copy],
                zero_points=zero_points[copy] if zero_points else None,
                x_scale=self.x_scale,
                groupsize=self.case.groupsize,
                fast_accum=self.fast,
                config=config,
            )

        offsets = self.weights.spread(zero_points[0], self.columns) if zero_points else 0
        error = partial(self._error, sampled=self.sampled + offsets)
        bound = timing.FAST_ERROR_BOUND if self.fast else timing.ERROR_BOUND
        return timing.returning(call, len(copies), error, bound)

    def _best(self) -> Settings:
        """The fastest at this very M of the tuned config and the leaders there and at the rungs."""
        ((op, rung, n, k),), m, device = self.cells(self.case), self.case.m, timing.DEVICE
        below = max(each for each in _core.LADDER if each < rung)
        rankings = [_core.ranking(op, size, n, k, device) for size in (m, rung, below)]
        ranked = dict.fromkeys(each[0] for each in chain(*zip_longest(*rankings)) if each)
        usable = [each for each in ranked if not _core.why_unusable(op, m, n, k, device, each)]
        screened = {config or "tuned": self.ours(config) for config in [None, *usable[:SCREENED]]}
        for contender in screened.values():
            contender.call(0)
        us = timing.microseconds(screened, rounds=3, graph_us=0)
        return {config: screened[config] for config in sorted(us, key=us.__getitem__)[:FINALISTS]}

    def _cublaslt(self, fast: bool) -> Settings:
        copies, one = _fp8_weights(self.case.n, self.case.k), torch.ones((), device="cuda")

        def call(copy: int) -> None:
            torch._scaled_mm(
                self.x,
                copies[copy][0].T,
                one,
                one,
                out_dtype=torch.bfloat16,
                use_fast_accum=fast,
                out=self.out,
            )

        return {"": self._peer(call, len(copies), copies[0][0][self.columns])}

    def _humming(self) -> Settings:
        from . import humming_peer

        def launched(dependent: bool) -> Contender:
            gemm = humming_peer.Gemm(self.weights, self.case, dependent)
            operands = self.x, self.x_scale, self.out
            return self._peer(lambda i: gemm(i, *operands), len(gemm.copies), self.sampled)

        return {name: launched(dependent) for name, dependent in timing.LAUNCHES.items()}

    def _read_floor(self) -> Settings:
        from .read_floor import WORDS, read

        copies, sink = self.weights.copies, torch.empty(WORDS, dtype=torch.int32, device="cuda")
        return {"": Contender(lambda copy: read(copies[copy][0], sink), len(copies), None)}

    def peers(self) -> Peers:
        peers: Peers = {"cublaslt_fp8": partial(self._cublaslt, self.fast)}
        if self.case.is_rounded:
            peers["cublaslt_fp8_fast"] = partial(self._cublaslt, True)
        if not self.zeros:
            peers["humming"] = self._humming
        if self.case.regime == "decode":
            peers["read_floor"] = self._read_floor
        if self.case.variant in BETWEEN_VARIANTS:
            peers["paddle_tune_best"] = self._best
        return peers
