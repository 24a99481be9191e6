"""Measures one shape of a user's kernel for the search."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from paddle_tune import _core
from paddle_tune.store.sweep_entry import Parameters, values
from paddle_tune.sweeping import outputs
from paddle_tune.sweeping.kernel import Kernel
from paddle_tune.sweeping.stopwatch import DeviceLostError, Stopwatch
from paddle_tune.tuning.search import MOST_CALLS, SHORTEST_US, Fault, Samples, back_and_forth

BASELINE = "baseline"  # Timed like a config, none of which is spelled so.

_LONGEST_RUN_US = 3000  # A config far slower than the best makes fewer calls.


class SweepRunner:
    """Builds a config when the search first asks for its time, and times only right ones.

    One config runs at a time, inside `blaming`, so a crash has only one suspect.
    """

    def __init__(
        self,
        kernel: Kernel,
        shape: Parameters,
        configs: Sequence[str],
        watch: Stopwatch,
        blaming: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self.heuristic = configs[0]
        # Nothing predicts a time. Shuffled, a screen that stops early still spans the space.
        self.predictions = dict.fromkeys(random.Random(0).sample(configs, len(configs)), 1.0)
        self.faults: dict[str, Fault] = {}
        self.why_no_graphs = ""  # One config that cannot be captured puts all on the same clock.
        self._kernel, self._shape, self._watch, self._blaming = kernel, shape, watch, blaming
        self._callables: dict[str, Callable[..., object]] = {}
        self._most_calls: dict[str, int] = {}
        self._graphs: dict[tuple[str, int], _core.Recording] = {}
        self._copies: list[Sequence[Any]] = []
        self._check_inputs: Sequence[Any] | None = None
        self._expected: list[Any] | None = None

    @property
    def clock(self) -> str:
        return "graph" if self._watch.on_gpu and not self.why_no_graphs else "host"

    def time(self, configs: Sequence[str], rounds: int, calls: int) -> Samples:
        for config in configs:
            if config not in self._callables and config not in self.faults:
                self._admit(config)
        inputs = self._cold_inputs(calls)
        samples: Samples = {config: [] for config in configs}
        for order in back_and_forth(configs, rounds):
            for config in order:
                if config not in self.faults:
                    with self._trying(config):
                        run = inputs[: self._most_calls[config]]
                        samples[config].append(self._us_a_call(config, run))
        return {config: times for config, times in samples.items() if config not in self.faults}

    def check(self, config: str) -> bool:
        inputs = self._inputs_to_check()
        with self._trying(config):
            # Whether the output is a fixed buffer or a block that an allocator hands out again,
            # the second call finds poison there, and not an earlier config's result.
            self._poison(self._callables[config](*inputs))
            if reason := self._why_wrong(self._callables[config](*inputs)):
                self.faults[config] = Fault("wrong", reason)
        if config in self.faults:
            self._check_inputs = None  # It may have written anywhere.
        return config not in self.faults

    def _admit(self, config: str) -> None:
        with self._trying(config):
            if config == BASELINE and self._kernel.baseline:
                self._callables[config] = partial(self._kernel.baseline, self._shape)
            else:
                self._callables[config] = self._kernel.build(values(config), self._shape)
        if config not in self.faults and self.check(config) and self.clock == "graph":
            with self._trying(config):
                if reason := self._why_not_captured(config):
                    self.why_no_graphs = f"{config}: {reason}"
        if config not in self.faults:
            inputs = self._cold_inputs(1)
            with self._trying(config):
                us = self._us_a_call(config, inputs)
                self._most_calls[config] = math.ceil(_LONGEST_RUN_US / us)

    def _why_not_captured(self, config: str) -> str | None:
        """Work on another stream or on the host escapes a capture silently, and would look free."""
        call, inputs = self._callables[config], self._inputs_to_check()
        results = []
        try:
            graph = self._watch.capture(lambda: results.append(call(*inputs)))
        except Exception as error:
            return _describe(error).partition("\n")[0]
        if not self._poison(results[0]):
            return "it returns no writable output, by which to tell that a graph does its work"
        self._watch.graph_us(graph)
        return self._why_wrong(results[0]) and "it does work outside the sweep's stream"

    def _poison(self, result: object) -> bool:
        self._watch.wait()
        poisoned = outputs.poison(result)
        self._watch.wait()
        return poisoned

    def _why_wrong(self, result: object) -> str | None:
        self._watch.wait()
        return outputs.why_wrong(result, self._expected, self._kernel.tolerance)

    def _inputs_to_check(self) -> Sequence[Any]:
        if self._check_inputs is None:
            self._check_inputs = inputs = self._kernel.make_inputs(self._shape)
            if self._kernel.reference:
                self._expected = outputs.expectation(self._kernel.reference(self._shape, *inputs))
            self._watch.wait()
        return self._check_inputs

    def _cold_inputs(self, calls: int) -> list[Sequence[Any]]:
        """For each call, a copy that has left the cache since its last use."""
        if not self._kernel.inputs:
            return [()]  # A second call would find the callable's own data in the cache.
        if not self._copies:
            self._copies.append(self._kernel.make_inputs(self._shape))
        size = sum(getattr(each, "nbytes", 0) for each in self._copies[0])
        period = 1 + math.ceil(self._watch.cold_bytes / size) if size else MOST_CALLS
        while len(self._copies) < min(period, calls):
            self._copies.append(self._kernel.make_inputs(self._shape))
        self._watch.wait()
        return [self._copies[call % period] for call in range(calls)]

    def _us_a_call(self, config: str, inputs: list[Sequence[Any]]) -> float:
        return max(self._time_once(config, inputs) / len(inputs), SHORTEST_US)

    def _time_once(self, config: str, inputs: list[Sequence[Any]]) -> float:
        call = self._callables[config]

        def make_calls() -> None:
            for each in inputs:
                call(*each)

        if self.clock == "host":
            return self._watch.host_us(make_calls)
        if (config, len(inputs)) not in self._graphs:
            self._graphs[config, len(inputs)] = self._watch.capture(make_calls)
        return self._watch.graph_us(self._graphs[config, len(inputs)])

    @contextmanager
    def _trying(self, config: str) -> Iterator[None]:
        with self._blaming(config):
            try:
                yield
            except Exception as error:
                kind = "memory" if "MemoryError" in type(error).__name__ else "error"
                self.faults[config] = Fault(kind, _describe(error))
            try:
                self._watch.wait()
            except DeviceLostError as error:
                self.faults[config] = Fault("fault", str(error))
                raise DeviceLostError(
                    f"{config} faulted ({error}), and this process can use the GPU no more; "
                    "run it again, and the sweep goes on without that config"
                ) from None


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
