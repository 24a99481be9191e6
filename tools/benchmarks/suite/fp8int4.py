"""The contenders of the fp8 x int4 rows."""

import sys
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import torch

from paddle_tune import _core
from paddle_tune.store.cell import Cell

from . import timing
from .cases import REGIMES, Case
from .timing import Contender

# Humming quantises the weights itself, so its output is held against the unquantised ones.
QUANTISATION_BOUND = 0.25


def _groupsize(case: Case) -> int:
    return 128 if case.variant.startswith("g128") else -1


def cell_of(case: Case) -> Cell:
    op = _core.fp8int4_op(
        _groupsize(case), case.variant == "g128_zeros", case.variant == "channel_fast"
    )
    return Cell(op, _core.bucket(case.m), case.n, case.k)


@lru_cache(1)
def _our_weights(n: int, k: int, groupsize: int) -> tuple[torch.Tensor, list[Any]]:
    """Gives q [N,K], uniform over all 16 values, and copies of (packed, scale, zero points)."""
    q = torch.randint(-8, 8, (n, k), dtype=torch.int8, device="cuda")
    packed = torch.empty(n // 2, k, dtype=torch.int8)
    _core.pack_int4(q.T.contiguous().cpu(), packed)
    shape = (-(-k // groupsize), n) if groupsize > 0 else (n,)
    scale = (0.01 + 0.02 * torch.rand(shape, device="cuda")).half()
    return q, timing.copies_of(packed.cuda(), scale, 0.05 * torch.randn_like(scale))


@lru_cache(1)
def _fp8_weights(n: int, k: int) -> list[Any]:
    return timing.copies_of(timing.random_fp8(n, k))


@lru_cache(1)
def _humming_layer(n: int, k: int, groupsize: int) -> tuple[Any, torch.Tensor, list[Any]] | None:
    from humming.layer import HummingLayer

    weights = torch.randn(n, k, device="cuda", dtype=torch.bfloat16)
    try:
        layer = HummingLayer(
            n,
            k,
            weight_config={"dtype": "int4", "group_size": max(groupsize, 0)},
            input_config={"dtype": "float8e4m3"},
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
        ).cuda()
        layer.load_from_unquantized(weights)
        layer.transform()
    except (AssertionError, RuntimeError, ValueError) as error:
        print(f"Humming refuses {n}x{k}, groupsize {groupsize}: {error!r}", file=sys.stderr)
        return None
    return layer, weights, timing.copies_of(layer.weight.data, layer.weight_scale.data)


class Trial:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.x = timing.random_fp8(case.m, case.k)
        self.out = torch.empty(case.m, case.n, device="cuda", dtype=torch.bfloat16)
        self.x_scale = torch.ones(case.m, 1, device="cuda")
        self.rows, self.columns = timing.sample(case.m), timing.sample(case.n)
        self.fast = case.variant == "channel_fast"
        self.bound = timing.FAST_ERROR_BOUND if self.fast else timing.ERROR_BOUND

    def _error(self, sampled_weights: torch.Tensor) -> float:
        expected = self.x[self.rows].double() @ sampled_weights.double().T
        return timing.relative_error(self.out[self.rows][:, self.columns], expected)

    def ours(self, config: str | None) -> Contender:
        case, groupsize = self.case, _groupsize(self.case)
        q, copies = _our_weights(case.n, case.k, groupsize)
        zeros = case.variant == "g128_zeros"
        workspace = torch.empty(64 << 20, dtype=torch.int8, device="cuda") if zeros else None

        def call(copy: int) -> None:
            packed, scale, zero_points = copies[copy]
            _core.fp8int4_gemm(
                self.x,
                packed,
                scale,
                self.out,
                zero_points=zero_points if zeros else None,
                x_scale=self.x_scale.view(-1),
                groupsize=groupsize,
                fast_accum=self.fast,
                config=config,
                workspace=workspace,
                stream=timing.stream(),
            )

        def spread(values: torch.Tensor) -> torch.Tensor:
            per_group = values.view(-1, case.n)[:, self.columns].double()
            span = groupsize if groupsize > 0 else case.k
            return per_group.repeat_interleave(span, 0)[: case.k].T

        _, scale, zero_points = copies[0]
        weights = q[self.columns] * spread(scale) + zeros * spread(zero_points)
        return Contender(call, len(copies), lambda: self._error(weights), self.bound)

    def _cublaslt(self) -> Contender:
        copies, one = _fp8_weights(self.case.n, self.case.k), torch.ones((), device="cuda")

        def call(copy: int) -> None:
            torch._scaled_mm(
                self.x,
                copies[copy][0].T,
                one,
                one,
                out_dtype=torch.bfloat16,
                use_fast_accum=self.fast,
                out=self.out,
            )

        weights = copies[0][0][self.columns]
        return Contender(call, len(copies), lambda: self._error(weights), timing.FAST_ERROR_BOUND)

    def _humming(self) -> Contender | None:
        from humming.tune import get_heuristics_config

        prepared = _humming_layer(self.case.n, self.case.k, _groupsize(self.case))
        if prepared is None:
            return None
        layer, weights, copies = prepared
        # Humming's own choice for this M. Left alone, it would also compile those for every other.
        choices = get_heuristics_config(layer.humming_config)
        choice = [entry for entry in choices if entry[0] < self.case.m <= entry[1]]

        def call(copy: int) -> None:
            layer.weight.data, layer.weight_scale.data = copies[copy]
            layer(self.x, outputs=self.out, input_scale=self.x_scale, tuning_config=choice)

        sampled = weights[self.columns]
        return Contender(call, len(copies), lambda: self._error(sampled), QUANTISATION_BOUND)

    def _read_floor(self) -> Contender:
        from .read_floor import WORDS, read

        _, copies = _our_weights(self.case.n, self.case.k, _groupsize(self.case))
        sink = torch.empty(WORDS, dtype=torch.int32, device="cuda")
        return Contender(lambda copy: read(copies[copy][0], sink), len(copies), None)

    def peers(self) -> dict[str, Contender]:
        peers = {"cublaslt_fp8": self._cublaslt()}
        has_humming = find_spec("humming") and self.case.variant != "g128_zeros"
        if has_humming and (humming := self._humming()):
            peers["humming"] = humming
        if find_spec("triton") and self.case.m in REGIMES["decode"]:
            peers["read_floor"] = self._read_floor()
        return peers

    def time(self, contenders: dict[str, Contender]) -> dict[str, float]:
        if self.case.variant != "channel_interleaved":
            return timing.microseconds(contenders)
        hidden = torch.zeros(self.case.m, self.case.k, device="cuda", dtype=torch.bfloat16)
        hidden.add_(1)
        return timing.microseconds(contenders, lambda: hidden.add_(1))
