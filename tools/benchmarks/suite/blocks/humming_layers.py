"""Humming's layers, with its own quantising kernels, and dependent launch for all that it runs."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from .. import humming_peer
from ..cases import Case
from . import glue
from .layers import Tensor, Weights
from .models import MODELS


def _gemm_cases(case: Case) -> dict[str, Case]:
    cases = {}
    for name, (experts, n, k) in MODELS[case.model].shapes.items():
        op, top_k = ("fp8int4_grouped", case.top_k) if experts > 1 else ("fp8int4", 0)
        cases[name] = Case(op, case.variant, case.m, n, k, experts, top_k=top_k)
    return cases


def _compile_glue(case: Case, step: str) -> None:
    steps = humming_peer.Glue(case._replace(m=1), dependent=True)
    ones = partial(torch.ones, device="cuda", dtype=torch.bfloat16)
    if step == "swiglu":
        steps.swiglu(ones(1, 2 * case.n))
    else:
        steps.quantise(ones(1, case.k))


def compile_jobs(case: Case) -> Iterator[tuple[object, Callable[[], object]]]:
    """As `humming_peer.compile_jobs`."""
    dense = [each for each in _gemm_cases(case).values() if not each.top_k]
    for each in dense[:2]:  # gate_up has the K of qkv.
        yield ("quantise", each.k), partial(_compile_glue, each, "quantise")
    if case.top_k:
        yield from humming_peer.compile_jobs(case._replace(op="moe"))
    else:
        yield ("dense swiglu", case.n), partial(_compile_glue, case, "swiglu")
    for each in dense:
        yield from humming_peer.compile_jobs(each)


class Humming:
    def __init__(self, weights: Weights, blocks: int, case: Case) -> None:
        cases = _gemm_cases(case)
        self.experts, self.widths = case.groups, {name: it.n for name, it in cases.items()}
        self.gemms = {name: humming_peer.Gemm(weights[name], cases[name], True) for name in cases}
        for gemm in self.gemms.values():
            gemm.copies = [tuple(it.clone() for it in gemm.copies[0]) for _ in range(blocks)]
        self.glue = {name: humming_peer.Glue(cases[name], True) for name in ("qkv", "o")}
        self.glue["gate_up"] = self.glue["down"] = humming_peer.Glue(case, True)

    def _gemm(
        self, name: str, block: int, x: Tensor, x_scale: Tensor, offsets: Tensor | None = None
    ) -> Tensor:
        out = x.new_empty(len(x), self.widths[name], dtype=torch.bfloat16)
        self.gemms[name](block, x, x_scale, out, offsets)
        return out

    def linear(self, name: str, block: int, x: Tensor) -> Tensor:
        return self._gemm(name, block, *self.glue[name].quantise(x))

    def mlp(self, block: int, x: Tensor) -> Tensor:
        gate_up = self.linear("gate_up", block, x)
        return self._gemm("down", block, *self.glue["down"].swiglu(gate_up))

    def moe(self, block: int, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        order, steps = glue.sort(ids, self.experts), self.glue["down"]
        rows = self._gemm("gate_up", block, *steps.scatter(x, order.places), order.offsets)
        rows = self._gemm("down", block, *steps.swiglu(rows), order.offsets)
        return glue.combine(rows, order.places, shares)
