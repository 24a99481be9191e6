"""The contenders of the rows with a whole layer of experts."""

from collections.abc import Callable
from functools import cached_property, partial

import torch

from paddle_tune.store.cell import Cell

from . import block_scaled, expert_ops, timing
from .cases import Case
from .mxfp4_weights import weights_of
from .our_ops import ops
from .routing import on_device, routings_of
from .timing import Contender, Settings
from .trial import BaseTrial, Peers

# The reference quantises no activations. Rounding x and the hidden rows to e4m3 costs about 5%,
# and one wrong expert of eight over 30%.
ERROR_BOUND = 8e-2
CHECKED_TOKENS = 3


def _one_after_the_other(first: Contender, second: Contender) -> Contender:
    def call(copy: int) -> None:
        first.call(copy % first.copies)
        second.call(copy % second.copies)

    def error() -> float:
        return sum(each.error() for each in (first, second) if each.error)

    copies, bound = max(first.copies, second.copies), first.bound + second.bound
    return Contender(call, copies, error, bound, first.outputs + second.outputs)


class Trial(BaseTrial):
    def __init__(self, case: Case) -> None:
        self.case, self.routings = case, routings_of(case)
        self.shapes = [(2 * case.n, case.k), (case.k, case.n)]  # gate_up, then down
        self.values: list[Callable[[int, torch.Tensor], torch.Tensor]]
        if case.variant == "fp8":
            self.copies = [block_scaled.random_weights(case.groups, *nk) for nk in self.shapes]
            self.values = [partial(block_scaled.values, copies[0]) for copies in self.copies]
        else:
            self.four_bit = [weights_of(case, *nk) for nk in self.shapes]
            self.copies = [weights.copies for weights in self.four_bit]
            self.values = [weights.values for weights in self.four_bit]
        self.x = torch.randn(case.m, case.k, device="cuda", dtype=torch.bfloat16)
        self.topk_weights = (0.5 + torch.rand(case.m, case.top_k, device="cuda")) / case.top_k
        self.tokens = timing.sample_of(range(case.m), CHECKED_TOKENS)
        self.columns = timing.sample(case.k)

    @staticmethod
    def cells(case: Case) -> list[Cell]:
        return expert_ops.cells_missed_by(Trial(case).ours(None))

    @cached_property
    def _expected(self) -> torch.Tensor:
        """At the sampled tokens and columns, under the first routing."""
        (gate_up, down), channels = self.values, torch.arange(2 * self.case.n, device="cuda")

        def expert_output(token: int, expert: int) -> torch.Tensor:
            gate, up = (gate_up(expert, channels) @ self.x[token].double()).chunk(2)
            return down(expert, self.columns) @ (torch.nn.functional.silu(gate) * up)

        choices = [
            torch.stack([expert_output(token, int(each)) for each in self.routings.ids[0, token]])
            for token in self.tokens
        ]
        return self._combined(torch.stack(choices))

    def _combined(self, choices: torch.Tensor) -> torch.Tensor:
        return (choices.double() * self.topk_weights[self.tokens][:, :, None]).sum(1)

    def ours(self, config: str | None) -> Contender:
        """It takes no config: its GEMMs look theirs up."""
        ids, groupsize = on_device(self.routings.ids), self.case.groupsize

        def call(copy: int) -> torch.Tensor:
            gate_up, down = (copies[copy % len(copies)] for copies in self.copies)
            routing = ids[copy % len(ids)], self.topk_weights
            return ops.moe(self.x, *routing, gate_up, down, groupsize=groupsize)

        def error(out: torch.Tensor) -> float:
            return timing.relative_error(out[self.tokens][:, self.columns], self._expected)

        return timing.returning(call, max(len(ids), *map(len, self.copies)), error, ERROR_BOUND)

    def _humming(self) -> Settings:
        """Its layer has no sort and no combine, so those are done here, outside the timing."""
        from . import humming_peer

        places, offsets = on_device(self.routings.places), on_device(self.routings.offsets)
        rows = self.case.m * self.case.top_k
        gate_up_out, down_out = (self.x.new_empty(rows, n) for n, _ in self.shapes)

        def error() -> float:
            choices = down_out[places[0][self.tokens].long()][:, :, self.columns]
            return timing.relative_error(self._combined(choices), self._expected)

        def launched(dependent: bool) -> Contender:
            gate_up, down = (
                humming_peer.Gemm(each, self.case, dependent) for each in self.four_bit
            )
            glue = humming_peer.Glue(self.case, dependent)

            def call(copy: int) -> None:
                turn = copy % len(places)
                gate_up(copy, *glue.scatter(self.x, places[turn]), gate_up_out, offsets[turn])
                down(copy, *glue.swiglu(gate_up_out), down_out, offsets[turn])

            turns = max(len(places), len(gate_up.copies), len(down.copies))
            return Contender(call, turns, error, ERROR_BOUND, (gate_up_out, down_out))

        return {name: launched(dependent) for name, dependent in timing.LAUNCHES.items()}

    def _deepgemm(self) -> Settings:
        """Its two GEMMs alone. In decode, the contiguous layout would be mostly padding."""
        problems, settings = [self.routings.fp8_problems(*nk) for nk in self.shapes], {}
        layouts = [layout for layout in problems[0] if layout in problems[1]]
        for layout in layouts[:1] if self.case.regime == "decode" else layouts:
            gate_up, down = (block_scaled.Gemm(each[layout]).deepgemm() for each in problems)
            for name in gate_up:
                settings[f"{layout}, {name}"] = _one_after_the_other(gate_up[name], down[name])
        return settings

    def peers(self) -> Peers:
        if self.case.variant == "fp8":
            return {"deepgemm": self._deepgemm}
        return {"humming": self._humming}
