"""Measures one cell on a real device."""

from collections.abc import Callable, Sequence

from paddle_tune import _core
from paddle_tune._core import LADDER
from paddle_tune.store.cell import Cell
from paddle_tune.tuning import output_check
from paddle_tune.tuning.arena import Arena
from paddle_tune.tuning.search import SHORTEST_US, Fault, Samples, back_and_forth
from paddle_tune.tuning.workloads.protocol import Describe, Launch

# A refused or failed launch. If the device itself has failed, the next wait raises as well.
_LAUNCH_ERRORS = (ValueError, TypeError, RuntimeError)


class DeviceRunner:
    """`starting` hears of each config that is about to run.

    With `one_at_a_time` the earlier ones have finished by then, so a fault has only one suspect.
    """

    def __init__(
        self,
        arena: Arena,
        describe: Describe,
        cell: Cell,
        dtype: str,
        starting: Callable[[str], None] = lambda config: None,
        one_at_a_time: bool = False,
    ) -> None:
        self.workload = describe(cell, dtype)
        self.predictions = self.workload.candidates(arena.device)
        self.heuristic = self.workload.heuristic(arena.device)
        self.faults: dict[str, Fault] = {}
        self._arena, self._bench = arena, arena.bench
        self._starting, self._one_at_a_time = starting, one_at_a_time
        first_m = max((rung for rung in LADDER if rung < cell.m), default=0) + 1
        self._m = cell.m
        self._ends = {first_m: describe(cell._replace(m=first_m), dtype), cell.m: self.workload}
        self._laid_out_m = 0
        self._launches: list[Launch] = []
        self._recordings: dict[tuple[str, int], _core.Recording] = {}

    def time(self, configs: Sequence[str], rounds: int, calls: int) -> Samples:
        self._lay_out(self._m)
        samples: Samples = {config: [] for config in configs}
        for turn in back_and_forth(configs, rounds):
            order = [config for config in turn if config not in self.faults]
            for batch in [[config] for config in order] if self._one_at_a_time else [order]:
                replayed = [config for config in batch if self._replay(config, calls)]
                for config, us in zip(replayed, self._bench.finish(), strict=True):
                    samples[config].append(max(us / calls, SHORTEST_US))
        return {config: times for config, times in samples.items() if config not in self.faults}

    def check(self, config: str) -> bool:
        for m in sorted(self._ends, reverse=True):
            self._lay_out(m)
            output_check.poison_output(self._arena, self._ends[m])
            self._starting(config)
            try:
                self._launch(m, 0)(config)
            except _LAUNCH_ERRORS as error:
                self.faults[config] = Fault("error", str(error))
            self._bench.finish()
            if config in self.faults:
                return False
            if reason := output_check.why_wrong(self._arena, self._ends[m]):
                self.faults[config] = Fault("wrong", f"at M={m}, {reason}")
                self._arena.forget_contents()  # It may have written anywhere.
                self._laid_out_m = 0
                return False
        return True

    def _replay(self, config: str, calls: int) -> bool:
        self._starting(config)
        try:
            if (config, calls) not in self._recordings:
                self._recordings[config, calls] = self._record(config, calls)
            self._bench.replay(self._recordings[config, calls])
        except _LAUNCH_ERRORS as error:
            self.faults[config] = Fault("error", str(error))
        return config not in self.faults

    def _record(self, config: str, calls: int) -> _core.Recording:
        period = self._arena.period
        launches = [self._launch(self._m, call % period) for call in range(calls)]

        def make_calls() -> None:
            for launch in launches:
                launch(config)

        return self._bench.record(make_calls)

    def _launch(self, m: int, copy: int) -> Launch:
        while len(self._launches) <= copy:
            tensors = self._arena.tensors(len(self._launches))
            self._launches.append(self._ends[m].bind(tensors, self._bench.stream))
        return self._launches[copy]

    def _lay_out(self, m: int) -> None:
        if m != self._laid_out_m:
            self._launches, self._recordings = [], {}
            self._arena.lay_out(self._ends[m].operands())
            self._laid_out_m = m
