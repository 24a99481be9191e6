"""The contenders of the rows with one grouped fp8 x int4 or fp8 x MXFP4 GEMM."""

import numpy as np
import torch

from paddle_tune import _core
from paddle_tune.store.cell import Cell

from . import block_scaled, expert_ops, timing
from .cases import Case
from .mxfp4_weights import weights_of
from .our_ops import ops
from .routing import on_device, routings_of
from .timing import Contender, Settings
from .trial import BaseTrial, Peers

# What the floor assumes: 4.6 TB/s on an H200, and the most that its fp8 GEMMs sustain.
SHARE_OF_PEAK_BANDWIDTH, FLOPS = 0.955, 1.4e15


def _fp8_problem(case: Case) -> block_scaled.Problem:
    return next(iter(routings_of(case).fp8_problems(case.n, case.k).values()))


class Trial(BaseTrial):
    def __init__(self, case: Case) -> None:
        self.case, self.routings = case, routings_of(case)
        self.weights = weights_of(case, case.n, case.k)
        if case.variant.endswith("_masked"):
            leading = [case.groups, self.routings.room]
            self.starts = np.arange(case.groups) * self.routings.room
            self.routing = on_device(self.routings.counts)
        else:
            leading = [case.m * case.top_k]
            self.starts = self.routings.offsets[0]
            self.routing = on_device(self.routings.offsets)
        self.x = timing.random_fp8(*leading, case.k)
        self.x_scale = 0.5 + torch.rand(*leading, device="cuda")
        self.out = torch.empty(*leading, case.n, device="cuda", dtype=torch.bfloat16)

    @staticmethod
    def cells(case: Case) -> list[Cell]:
        return expert_ops.cells_missed_by(Trial(case).ours(None))

    @staticmethod
    def cells_of_peers(case: Case) -> dict[str, list[Cell]]:
        return {} if case.has_mxfp4 else {"paddle_tune_fp8": _fp8_problem(case).cells()}

    def _error(self, out: torch.Tensor) -> float:
        columns, counts = timing.sample(self.case.n), self.routings.counts[0]
        x, x_scale, out = self.x.flatten(0, -2), self.x_scale.view(-1, 1), out.flatten(0, -2)
        results, expected = [], []
        for expert in timing.sample_of(np.flatnonzero(counts).tolist()):
            rows = int(self.starts[expert]) + timing.sample(int(counts[expert]), 16)
            left = x[rows].double() * x_scale[rows]
            expected.append(left @ self.weights.values(expert, columns).T)
            results.append(out[rows][:, columns])
        return timing.relative_error(torch.cat(results), torch.cat(expected))

    def ours(self, config: str | None) -> Contender:
        copies, expected_m = self.weights.copies, self.routings.expected_m
        options = {"x_scale": self.x_scale, "config": config}
        int4_options = {"groupsize": self.case.groupsize, **options}

        def call(copy: int) -> torch.Tensor:
            weights, routing = copies[copy % len(copies)], self.routing[copy % len(self.routing)]
            if self.case.has_mxfp4:
                return ops.fp8fp4_grouped_gemm(self.x, weights, routing, **options)
            operands = self.x, *weights, routing
            if self.x.ndim == 3:
                return ops.fp8int4_grouped_gemm_masked(*operands, expected_m, **int4_options)
            return ops.fp8int4_grouped_gemm(*operands, **int4_options)

        return timing.returning(call, max(len(copies), len(self.routing)), self._error)

    def _humming(self) -> Settings:
        from . import humming_peer

        operands = self.x.flatten(0, -2), self.x_scale, self.out.flatten(0, -2)

        def launched(dependent: bool) -> Contender:
            gemm = humming_peer.Gemm(self.weights, self.case, dependent)
            return Contender(
                lambda copy: gemm(copy, *operands, self.routing[copy % len(self.routing)]),
                max(len(gemm.copies), len(self.routing)),
                lambda: self._error(self.out),
                timing.FAST_ERROR_BOUND,
                (self.out,),
            )

        return {name: launched(dependent) for name, dependent in timing.LAUNCHES.items()}

    def _mslk(self) -> Settings:
        from . import mslk_peer

        copies, latest = mslk_peer.copies_of(self.weights), {}
        counts = on_device(self.routings.counts, torch.int64)

        def call(copy: int) -> None:
            latest["out"] = mslk_peer.gemm(
                self.x, self.x_scale, copies[copy % len(copies)], counts[copy % len(counts)]
            )

        turns, bound = max(len(copies), len(counts)), mslk_peer.ERROR_BOUND
        return {"": Contender(call, turns, lambda: self._error(latest["out"]), bound)}

    def _our_fp8(self) -> Settings:
        problem = _fp8_problem(self.case)
        return {problem.layout: block_scaled.Gemm(problem).ours(None)}

    def peers(self) -> Peers:
        peers: Peers = {"humming": self._humming}
        if not self.case.has_mxfp4:
            peers["paddle_tune_fp8"] = self._our_fp8
        if self.case.variant in ("g128", "g128_skewed"):  # It has no other layout or scales.
            peers["mslk"] = self._mslk
        return peers

    def computed_us(self) -> dict[str, float]:
        """The floor: the active bytes or the flops, whichever takes longer, and no launch."""
        n, k, rows = self.case.n, self.case.k, self.case.m * self.case.top_k
        active_bytes = np.count_nonzero(self.routings.counts, 1) * n * k / 2 + rows * (k + 2 * n)
        peak = _core.device_info(timing.DEVICE)["memory_bytes_per_second"]
        reading = active_bytes / (SHARE_OF_PEAK_BANDWIDTH * peak)
        return {
            "floor": round(1e6 * float(np.maximum(reading, 2 * rows * n * k / FLOPS).mean()), 3)
        }
