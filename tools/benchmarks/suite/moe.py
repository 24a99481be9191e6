"""The contenders of the rows with a whole layer: of experts, or a dense MLP, which is one."""

from functools import cached_property, partial

import torch

from paddle_tune.torch import ops

from . import block_scaled, gemm, packing, timing
from .cases import Case
from .routing import on_device, routings_of
from .timing import Contender, Settings
from .trial import BaseTrial, Peers
from .weights import Tensor, weights_of

# The reference rounds no activations. Rounding x and the hidden rows to e4m3 costs about 5%, and
# one wrong expert of eight over 30%.
ERROR_BOUNDS = {"fp8": 8e-2, "16bit": 2e-2}
CHECKED_TOKENS = 3


class Trial(BaseTrial):
    def __init__(self, case: Case) -> None:
        self.case, self.routings = case, routings_of(case)
        if case.is_block_scaled:
            self.copies = [block_scaled.random_weights(case.groups, *it) for it in case.shapes]
            self.values = [partial(block_scaled.values, copies[0]) for copies in self.copies]
        else:
            self.weights = weights_of(case)
            pack = packing.tuples if case.op == "moe" else packing.objects
            self.copies = [pack(weights) for weights in self.weights]
            self.values = [weights.values for weights in self.weights]
        self.x = torch.randn(case.m, case.k, device="cuda", dtype=torch.bfloat16)
        self.shares = torch.ones(case.m, 1, device="cuda")
        if case.top_k:
            self.shares = (0.5 + torch.rand(case.m, case.top_k, device="cuda")) / case.top_k
        self.ids, self.bound = on_device(self.routings.ids), ERROR_BOUNDS[case.format.input_format]
        self.tokens = timing.sample_of(range(case.m), CHECKED_TOKENS)
        self.columns = timing.sample(case.k)

    @cached_property
    def _expected(self) -> Tensor:
        """At the sampled tokens and columns, under the first routing."""
        (gate_up, down), channels = self.values, torch.arange(2 * self.case.n, device="cuda")

        def expert_output(token: int, expert: int) -> Tensor:
            gate, up = (gate_up(expert, channels) @ self.x[token].double()).chunk(2)
            return down(expert, self.columns) @ (torch.nn.functional.silu(gate) * up)

        choices = [
            torch.stack([expert_output(token, int(each)) for each in self.routings.ids[0, token]])
            for token in self.tokens
        ]
        return self._combined(torch.stack(choices))

    def _combined(self, choices: Tensor) -> Tensor:
        return (choices.double() * self.shares[self.tokens][:, :, None]).sum(1)

    def _error(self, out: Tensor) -> float:
        return timing.relative_error(out[self.tokens][:, self.columns], self._expected)

    def ours(self, config: str | None) -> Contender:
        """It takes no config: its GEMMs look theirs up."""
        case, ids = self.case, self.ids if self.case.top_k else []
        options = {"groupsize": 128} if case.op == "moe" and case.has("g128") else {}

        def call(copy: int) -> Tensor:
            gate_up, down = (copies[copy % len(copies)] for copies in self.copies)
            if case.op == "mlp":
                return ops.mlp(self.x, gate_up, down)
            return ops.moe(self.x, ids[copy % len(ids)], self.shares, gate_up, down, **options)

        turns = max(len(ids), *map(len, self.copies))
        return timing.returning(call, turns, self._error, self.bound)

    def _our_gemms(self) -> Settings:
        names = ("gemm_16bit", "int4_g128") if self.case.has("16bit") else ("fp8int4", "g128")
        trials = (gemm.Trial(Case(*names, self.case.m, *shape)) for shape in self.case.shapes)
        return {"": timing.one_after_the_other(*(trial.ours(None) for trial in trials))}

    def _humming_fp8(self, dependent: bool) -> Settings:
        """Its layer has no sort and no combine, so those are done here, outside the timing."""
        from . import humming_peer

        places, offsets = on_device(self.routings.places), on_device(self.routings.offsets)
        outs = [self.x.new_empty(self.case.routed_rows, n) for n, _ in self.case.shapes]
        gate_up, down = (humming_peer.Gemm(it, self.case, dependent) for it in self.weights)
        glue = humming_peer.Glue(self.case, dependent)

        def call(copy: int) -> None:
            turn = copy % len(places)
            gate_up(copy, *glue.scatter(self.x, places[turn]), outs[0], expert_layout=offsets[turn])
            down(copy, *glue.swiglu(outs[0]), outs[1], expert_layout=offsets[turn])

        def error() -> float:
            choices = outs[1][places[0][self.tokens].long()][:, :, self.columns]
            return timing.relative_error(self._combined(choices), self._expected)

        turns = max(len(places), len(gate_up.copies), len(down.copies))
        return {"": Contender(call, turns, error, self.bound, tuple(outs))}

    def _humming_16bit(self, dependent: bool) -> Settings:
        """Its GEMMs gather their own rows, by indices that are sorted outside the timing."""
        from . import humming_peer
        from .combine import combine

        outs = [self.x.new_empty(self.case.routed_rows, n) for n, _ in self.case.shapes]
        gate_up, down = (humming_peer.Gemm(it, self.case, dependent) for it in self.weights)
        indices = [(gate_up.indices(ids), down.indices(ids)) for ids in self.ids]
        glue = humming_peer.Glue(self.case, dependent)

        def call(dependent_combine: bool, copy: int) -> Tensor:
            first, second = indices[copy % len(indices)]
            gate_up(copy, self.x, None, outs[0], top_k=self.case.top_k, **first)
            down(copy, *glue.swiglu(outs[0]), outs[1], top_k=1, **second)
            return combine(outs[1], None, self.shares, dependent_combine)

        turns = max(len(indices), len(gate_up.copies), len(down.copies))
        combines = {"": True, ", plain combine": False} if dependent else {"": False}
        checks = self._error, self.bound, tuple(outs)
        return {
            name: timing.returning(partial(call, launch), turns, *checks)
            for name, launch in combines.items()
        }

    def _humming(self) -> Settings:
        layers = self._humming_16bit if self.case.has("16bit") else self._humming_fp8
        return {
            launch + name: contender
            for launch, dependent in timing.LAUNCHES.items()
            for name, contender in layers(dependent).items()
        }

    def _deepgemm(self) -> Settings:
        """Its two GEMMs alone. In decode, the contiguous layout would be mostly padding."""
        problems = [block_scaled.problems_of(self.routings, *it) for it in self.case.shapes]
        layouts, settings = [layout for layout in problems[0] if layout in problems[1]], {}
        for layout in layouts[:1] if self.case.regime == "decode" else layouts:
            gate_up, down = (block_scaled.Gemm(each[layout]).deepgemm() for each in problems)
            for name, first in gate_up.items():
                settings[f"{layout}, {name}"] = timing.one_after_the_other(first, down[name])
        return settings

    def peers(self) -> Peers:
        if self.case.op == "mlp":
            return {"paddle_tune_gemms": self._our_gemms}
        if self.case.is_block_scaled:
            return {"deepgemm": self._deepgemm}
        return {"humming": self._humming}
