"""Measures one key on a real device."""

from collections.abc import Callable, Sequence
from functools import cache

from paddle_tune import _core
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning import output_check
from paddle_tune.tuning.arena import Arena
from paddle_tune.tuning.between import Ranking
from paddle_tune.tuning.plan import first_m_of_bucket
from paddle_tune.tuning.rates import Slowdown
from paddle_tune.tuning.search import SHORTEST_US, Fault, Samples, back_and_forth
from paddle_tune.tuning.workloads.protocol import Describe, Device, Launch

# A refused or failed launch. If the device itself has failed, the next wait raises as well.
LAUNCH_ERRORS = (ValueError, TypeError, RuntimeError)


class DeviceRunner:
    """`starting` hears of each config that is about to run.

    With `one_at_a_time` the earlier ones have finished by then, so a fault has only one suspect.
    """

    def __init__(
        self,
        arena: Arena,
        describe: Describe,
        key: TuningKey,
        dtype: str,
        starting: Callable[[str], None] = lambda config: None,
        one_at_a_time: bool = False,
        slowdown: Slowdown | None = None,
    ) -> None:
        self._at = cache(lambda m: describe(key._replace(m=m), dtype))
        self.workload = self._at(key.m)
        self.heuristic = self.workload.heuristic(arena.device)
        self.faults: dict[str, Fault] = {}
        self._arena, self._bench = arena, arena.bench
        self._starting, self._one_at_a_time = starting, one_at_a_time
        self._m = key.m
        self.first_m = first_m_of_bucket(key.m)
        self.range_ends: Sequence[int] = (
            [key.m] if self.workload.m_is_a_hint else _core.m_range_ends(key.m)
        )
        self._as_measured: Device = arena.device
        if slowdown and slowdown != Slowdown():
            self._as_measured = slowdown.applied_to(_core.device_info(arena.device))
        self.predictions = self.ranking(key.m).predictions
        self._laid_out_m = 0
        self._launches: list[Launch] = []
        self._recordings: dict[tuple[str, int], _core.Recording] = {}

    def ranking(self, m: int) -> Ranking:
        """The candidates at the card's nominal rates and at its measured ones, by the latter."""
        predictions = self._at(m).candidates(self._arena.device)
        heuristic = self.heuristic if m == self._m else next(iter(predictions))
        if self._as_measured != self._arena.device:
            measured = self._at(m).candidates(self._as_measured)
            predictions = measured | self.predict(
                m, [it for it in predictions if it not in measured]
            )
        return Ranking(predictions, heuristic)

    def predict(self, m: int, configs: Sequence[str]) -> dict[str, float]:
        predictions: dict[str, float] = self._at(m).predict(self._as_measured, configs)
        return predictions

    def time(self, configs: Sequence[str], rounds: int, calls: int, m: int = 0) -> Samples:
        self._lay_out(m or self._m)
        samples: Samples = {config: [] for config in configs}
        for turn in back_and_forth(configs, rounds):
            order = [config for config in turn if config not in self.faults]
            for batch in [[config] for config in order] if self._one_at_a_time else [order]:
                replayed = [config for config in batch if self._replay(config, calls)]
                for config, us in zip(replayed, self._bench.finish(), strict=True):
                    samples[config].append(max(us / calls, SHORTEST_US))
        return {config: times for config, times in samples.items() if config not in self.faults}

    def check(self, config: str, ms: Sequence[int] = ()) -> bool:
        """At these M, or else at both ends of the bucket."""
        for m in sorted({*ms} or {self.first_m, self._m}, reverse=True):
            self._lay_out(m)
            output_check.poison_output(self._arena, self._at(m))
            self._starting(config)
            try:
                self._launch(0)(config)
            except LAUNCH_ERRORS as error:
                self.faults[config] = Fault("error", str(error))
            self._bench.finish()
            if config in self.faults:
                return False
            if reason := output_check.why_wrong(self._arena, self._at(m)):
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
        except LAUNCH_ERRORS as error:
            self.faults[config] = Fault("error", str(error))
        return config not in self.faults

    def _record(self, config: str, calls: int) -> _core.Recording:
        period = self._arena.period
        launches = [self._launch(call % period) for call in range(calls)]

        def make_calls() -> None:
            for launch in launches:
                launch(config)

        return self._bench.record(make_calls)

    def _launch(self, copy: int) -> Launch:
        while len(self._launches) <= copy:
            tensors = self._arena.tensors(len(self._launches))
            self._launches.append(self._at(self._laid_out_m).bind(tensors, self._bench.stream))
        return self._launches[copy]

    def _lay_out(self, m: int) -> None:
        if m != self._laid_out_m:
            self._launches, self._recordings = [], {}
            self._arena.lay_out(self._at(m).operands())
            self._laid_out_m = m
