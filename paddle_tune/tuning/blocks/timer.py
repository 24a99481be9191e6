"""Records and times a block on a real device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_tune import _core
from paddle_tune.tuning.arena import Arena
from paddle_tune.tuning.blocks.failures import IN_A_BLOCK
from paddle_tune.tuning.blocks.plan import Batch, Step, experts_of, op_of
from paddle_tune.tuning.blocks.search import Choice, Times
from paddle_tune.tuning.device_runner import LAUNCH_ERRORS
from paddle_tune.tuning.search import REPLAY_US, SHORTEST_US, Fault, back_and_forth
from paddle_tune.tuning.workloads.protocol import OUT, Operand
from paddle_tune.tuning.workloads.routing import routed_ids

_MOST_BLOCKS = 4  # In one recording. Each has its own weights, unless one outgrows the cache.
_RECORDING_US = 500.0
_X_SPREAD = -0.5, 0.5
_GEMM_WORKSPACE = 64 * 2**20
# Two right configs differ by the rounding of what passes between the GEMMs.
_AGREEMENT = {"16bit": 2e-2, "fp8": 6e-2}


class BlockTimer:
    """A plainly launched kernel writes each step's x. It stands for the norm or the attention.

    `faults` is by `name`. With `one_at_a_time`, `starting` hears the name of the one new config.
    """

    def __init__(
        self,
        arena: Arena,
        batch: Batch,
        dtype: str,
        faults: dict[str, Fault],
        starting: Callable[[str | None], None] = lambda name: None,
        one_at_a_time: bool = False,
    ) -> None:
        self._arena, self._bench, self._batch, self._dtype = arena, arena.bench, batch, dtype
        self._faults, self._starting, self._one_at_a_time = faults, starting, one_at_a_time
        self._keys = [span.key for span in batch.spans.values()]
        self._device_name = _core.device_info(arena.device)["name"]
        self._recordings: dict[Choice, _core.Recording] = {}
        self._have_run: set[str] = set()
        self._blocks, self.replay_us = 1, REPLAY_US

        operands = {"workspace": Operand("int8", (self._workspace_bytes(),), None)}
        for index, step in enumerate(batch.steps):
            operands |= {f"{index}.{name}": it for name, it in self._operands(step).items()}
        arena.lay_out(operands, _MOST_BLOCKS)
        self._calls = [
            [self._bind(index, arena.tensors(block)) for index in range(len(batch.steps))]
            for block in range(_MOST_BLOCKS)
        ]

    def name(self, place: int, config: str) -> str:
        return f"{self._keys[place].text} {config}"

    def allows(self, place: int, config: str) -> bool:
        if self.name(place, config) in self._faults:
            return False
        return not _core.why_unusable(*self._keys[place], self._arena.device, config)

    def introduce(self, untuned: Choice, stored: Choice) -> None:
        """Runs each step untuned and then with one stored config more, so a crash has a suspect.

        Untuned, that is the step's first GEMM, since only gate_up takes on a fusion.
        """
        places = {shape: place for place, shape in enumerate(self._batch.spans)}
        for step, call in zip(self._batch.steps, self._calls[0], strict=True):
            own, choice = [places[shape] for shape in step], list(untuned)
            for place, config in (own[0], untuned[own[0]]), *((it, stored[it]) for it in own):
                choice[place] = config
                self._starting(self.name(place, config))
                self._select(tuple(choice))
                try:
                    call()
                except ValueError as error:
                    if config == untuned[place]:  # The op refuses these layers.
                        raise
                    raise RuntimeError(str(error)) from error
                self._bench.finish()
                self._have_run.update(self.name(it, choice[it]) for it in own)

    def warm_up(self, choice: Choice) -> list[Step]:
        """Sizes the recordings. Gives the steps that look configs up, as `moe` may not."""
        self._starting(None)
        self._select(choice)
        tuned = []
        for step, call in zip(self._batch.steps, self._calls[0], strict=True):
            _core.reset_counters()
            call()
            if missed := _core.missed_keys():
                raise ValueError(f"the block looked up {missed[0][0]}, which its plan lacks")
            if _core.counters()["hits"]:
                tuned.append(step)
        self._bench.finish()
        self._have_run.update(map(self.name, range(len(choice)), choice))
        us = min(self.time([choice], 2).get(choice, [math.inf]))
        self._blocks = min(max(math.ceil(_RECORDING_US / us), 1), _MOST_BLOCKS)
        self.replay_us = REPLAY_US + self._blocks * us
        self._recordings.clear()
        return tuned

    def time(self, choices: Sequence[Choice], rounds: int, afresh: bool = False) -> Times:
        if afresh:
            self._recordings.clear()
        # All are recorded first, so that the card does not idle between the timings of a round.
        times: Times = {it: [] for it in dict.fromkeys(choices) if self._record(it)}
        order = [it for turn in back_and_forth(list(times), rounds) for it in turn]
        for batch in [[it] for it in order] if self._one_at_a_time else [order]:
            # A long graph takes the host a while to send, so an idle card's first time is dropped.
            for choice in *batch[:1], *batch:
                self._starting(self._suspect(choice))
                self._bench.replay(self._recordings[choice])
            for choice, us in zip(batch, self._bench.finish()[1:], strict=True):
                times[choice].append(max(us / self._blocks, SHORTEST_US))
                self._have_run.update(map(self.name, range(len(choice)), choice))
        return times

    def disagreeing(self, choice: Choice, trusted: Choice) -> list[Step]:
        """The steps whose outputs differ. Fused, a config runs code that it does not run alone."""
        steps = []
        outputs = zip(self._batch.steps, self._outputs(choice), self._outputs(trusted), strict=True)
        for step, actual, expected in outputs:
            bound = max(_AGREEMENT[op_of(shape).input_format] for shape in step)
            finite = np.isfinite(expected)  # Random weights may take float16 out of range.
            distance = np.linalg.norm(actual[finite] - expected[finite])
            if not distance <= bound * np.linalg.norm(expected[finite]):
                steps.append(step)
        return steps

    def _outputs(self, choice: Choice) -> list[NDArray[np.float64]]:
        self._starting(None)
        self._select(choice)
        tokens, outputs = self._batch.tokens, []
        rows = sorted({0, tokens // 3, 2 * tokens // 3, tokens - 1})
        for index, step in enumerate(self._batch.steps):
            self._bench.poison(self._arena.address(f"{index}.{OUT}"), tokens * step[-1].n)
            self._calls[0][index]()
            outputs.append(self._arena.read_rows(f"{index}.{OUT}", rows).astype(np.float64))
        return outputs

    def _suspect(self, choice: Choice) -> str | None:
        new = set(map(self.name, range(len(choice)), choice)) - self._have_run
        return new.pop() if len(new) == 1 else None

    def _record(self, choice: Choice) -> bool:
        def make_calls() -> None:
            self._select(choice)  # In here, since a CPU's recording calls this at each replay.
            for calls in self._calls[: self._blocks]:
                for call in calls:
                    call()

        if choice not in self._recordings:
            self._starting(self._suspect(choice))
            try:
                self._recordings[choice] = self._bench.record(make_calls)
            except LAUNCH_ERRORS as error:
                if name := self._suspect(choice):
                    self._faults[name] = Fault("error", f"{IN_A_BLOCK}{error}")
        return choice in self._recordings

    def _select(self, choice: Choice) -> None:
        """`mlp` and `moe` take their configs only from the table, which is this process's own."""
        pairs = zip(self._keys, choice, strict=True)
        _core.set_table([(key.text, self._device_name, config) for key, config in pairs])

    def _rows(self, step: Step) -> int:
        return self._batch.tokens * (self._batch.top_k if experts_of(step[0]) else 1)

    def _workspace_bytes(self) -> int:
        """Room for each GEMM's own, and for all its rows and sums in float32."""
        return max(
            sum(_GEMM_WORKSPACE + 4 * self._rows(step) * (it.n + it.k) for it in step)
            for step in self._batch.steps
        )

    def _operands(self, step: Step) -> dict[str, Operand]:
        """By the names in the op's schema."""
        batch, experts = self._batch, experts_of(step[0])
        operands = {
            "x": Operand(self._dtype, (batch.tokens, step[0].k), _X_SPREAD),
            OUT: Operand(self._dtype, (batch.tokens, step[-1].n), None),
        }
        # Tokens share experts, so about half as many are read as are chosen.
        share = min(self._rows(step) / (2 * experts * batch.ep), 1) if experts else 1
        for prefix, shape in zip(_prefixes(step), step, strict=True):
            parts = op_of(shape).workload(batch.spans[shape].key, self._dtype).parts
            operands |= {prefix + name: replace(it, read_share=share) for name, it in parts.items()}
        if experts:
            ids = routed_ids(batch.tokens, batch.top_k, experts, batch.ep)
            first, *others = (it.tobytes() for it in ids)
            operands["topk_ids"] = Operand("int32", ids.shape[1:], first, False, tuple(others))
            operands["topk_weights"] = Operand("float32", ids.shape[1:], (0.05, 0.2))
        return operands

    def _bind(self, index: int, tensors: dict[str, _core.Tensor]) -> Callable[[], None]:
        step, own = self._batch.steps[index], f"{index}."
        arguments: dict[str, Any] = {
            name.removeprefix(own): it for name, it in tensors.items() if name.startswith(own)
        }
        for prefix, op in zip(_prefixes(step), map(op_of, step), strict=True):
            arguments |= {f"{prefix}packing": op.packing, f"{prefix}groupsize": op.groupsize}
        fused = _core.quantized_moe if experts_of(step[0]) else _core.quantized_mlp
        function = fused if len(step) == 2 else _core.quantized_gemm
        ours = partial(
            function, **arguments, stream=self._bench.stream, workspace=tensors["workspace"]
        )
        x = arguments["x"]
        theirs = partial(
            self._bench.fill, x.pointer, math.prod(x.shape), x.dtype, index, *_X_SPREAD
        )

        def call() -> None:
            theirs()
            ours()

        return call


def _prefixes(step: Step) -> tuple[str, ...]:
    return ("gate_up_", "down_") if len(step) == 2 else ("",)
