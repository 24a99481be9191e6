"""`paddle_tune.sweep`: what is left to do, the search of each shape, and the saving."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from paddle_tune.errors import InputError, excerpt
from paddle_tune.store import config_file, log, signals, sweep_entry
from paddle_tune.store.files import StrPath
from paddle_tune.store.sweep_entry import Case, Parameters, values
from paddle_tune.sweeping.crash_note import CrashNote, log_crashes
from paddle_tune.sweeping.frameworks import choose_device
from paddle_tune.sweeping.kernel import Kernel, Space, expand
from paddle_tune.sweeping.lookup import DEFAULT_PATH
from paddle_tune.sweeping.runner import BASELINE, SweepRunner
from paddle_tune.sweeping.stopwatch import DeviceLostError, OnStream, Stopwatch, stopwatch_on
from paddle_tune.tuning.job import Machine
from paddle_tune.tuning.search import (
    EXHAUSTIVE,
    Effort,
    Fault,
    Findings,
    Hints,
    final_calls,
    search,
)
from paddle_tune.tuning.session import Notify, print_notice

# A longer screen than the ops', which have a cost model to put the likely winners first.
_EFFORT = Effort(40_000, 2, 100, 10_000, 3)
_COMPARISON_ROUNDS = 7


@dataclass(frozen=True)
class Result:
    """One shape's outcome. What is unknown is None."""

    shape: dict[str, Any]
    config: dict[str, Any] | None  # None if every config failed.
    us: float | None
    baseline_us: float | None
    tflops: float | None
    baseline_tflops: float | None
    clock: str | None  # "graph" or "host".
    timed: int  # How many configs this run has timed.
    failures: dict[str, Fault]  # By config, as the log spells it.
    resumed: bool


def sweep(
    name: str,
    shapes: Space,
    configs: Space | Callable[[Parameters], Space],
    build: Callable[[Parameters, Parameters], Callable[..., object]],
    *,
    inputs: Callable[[Parameters], Sequence[Any]] | None = None,
    reference: Callable[..., object] | None = None,
    baseline: Callable[..., object] | None = None,
    flops: Callable[[Parameters], float] | None = None,
    tolerance: float = 1e-2,
    output: StrPath = DEFAULT_PATH,
    version: str = "",
    force: bool = False,
    exhaustive: bool = False,
    device: str | int = "auto",
    on_stream: OnStream | None = None,
    timeout: float | None = 300,
    notify: Notify = print_notice,
) -> list[Result]:
    """Finds and saves the fastest right config of a kernel for each shape. See docs/sweep.md.

    `build(config, shape)` gives a callable, which takes `*inputs(shape)` and returns its output.
    `reference` and `baseline` take `(shape, *inputs)`. A config that raises or is wrong is skipped.
    One that crashes, or hangs for `timeout` seconds, ends this process, and the next run skips it.
    """
    sweep_entry.check_name(name, "the kernel's name")
    optional = {"inputs": inputs, "reference": reference, "baseline": baseline, "flops": flops}
    _check_arguments(build, optional | {"on_stream": on_stream}, tolerance, timeout)
    spaces = _spaces(name, shapes, configs)
    work = {case: float(flops(values(case.shape))) if flops else 0.0 for case in spaces}
    ordinal = choose_device(device)
    book = _Book(os.path.abspath(output), Machine.here(ordinal), str(version))
    results = {} if force else book.resumed(spaces)
    if left := [case for case in spaces if case not in results]:  # A full file may be read-only.
        kernel = Kernel(build, inputs, reference, baseline, tolerance)
        config_file.check_output(book.path)
        log.prepare_for(book.path)
        with (
            signals.as_interrupts(),
            closing(book.file),
            closing(CrashNote(book.path, timeout)) as note,
            stopwatch_on(ordinal, on_stream) as watch,
        ):
            effort = EXHAUSTIVE if exhaustive else _EFFORT
            run = _Run(kernel, effort, book, note, watch, notify)
            for case in left:
                results[case] = run.tune(case, spaces[case], work[case])
    return [results[case] for case in spaces]


def _check_arguments(
    build: object, optional: Mapping[str, object], tolerance: object, timeout: object
) -> None:
    given = {name: value for name, value in optional.items() if value is not None}
    for name, value in {"build": build, **given}.items():
        if not callable(value):
            raise InputError(f"{name} is {excerpt(value)}; give a function")
    if not (isinstance(tolerance, (int, float)) and 0 <= tolerance < math.inf):
        raise InputError(f"the tolerance is {excerpt(tolerance)}; give a number from 0 up")
    if timeout is not None and not (isinstance(timeout, (int, float)) and 0 < timeout < 1e9):
        raise InputError(f"the timeout is {excerpt(timeout)}; give seconds above 0, or None")


def _spaces(
    name: str, shapes: Space, configs: Space | Callable[[Parameters], Space]
) -> dict[Case, list[str]]:
    cases = [Case(name, shape) for shape in expand(shapes, "shape")]
    if callable(configs):
        return {case: expand(configs(values(case.shape)), "config") for case in cases}
    return dict.fromkeys(cases, expand(configs, "config"))


class _Book:
    """What the file and its log hold for one device."""

    def __init__(self, path: str, machine: Machine, version: str) -> None:
        self.path, self._machine, self._version = path, machine, version
        if not os.path.isfile(path):
            config_file.check_output(path)
        self.file = config_file.Output(path)
        self.file.settle()
        rows = self.file.contents().sweep_rows
        self._saved = {key: config for key, device, config in rows if device == machine.name}
        log_crashes(path)
        self._winners: dict[tuple[str, str], log.Trial] = {}
        self._faults: dict[str, dict[str, Fault]] = {}
        for it in log.Reader(log.path_for(path), missing_ok=True).with_trials():
            if not isinstance(it, log.Trial) or it.device != machine.name:
                continue
            if it.status == "winner":
                self._winners[it.key, it.config] = it
            if it.kernel_version == version:
                faults = self._faults.setdefault(it.key, {})
                faults.pop(it.config, None)
                if it.failed:
                    faults[it.config] = Fault(it.status, it.message)

    def resumed(self, spaces: Mapping[Case, list[str]]) -> dict[Case, Result]:
        results = {}
        for case, configs in spaces.items():
            if (config := self._saved.get(case.key, "")) in configs:
                winner = self._winners.get((case.key, config), self.trial(case, config, "winner"))
                if winner.kernel_version == self._version:
                    results[case] = _result(case, winner, self._faults.get(case.key, {}), 0, True)
        return results

    def crashes(self, case: Case) -> dict[str, Fault]:
        faults = self._faults.get(case.key, {})
        return {config: fault for config, fault in faults.items() if fault.kind == "fault"}

    def trial(self, case: Case, config: str, status: str, **fields: Any) -> log.Trial:
        return log.Trial(
            key=case.key,
            device=self._machine.name,
            driver=self._machine.driver,
            kernel_version=self._version,
            config=config,
            status=status,
            **fields,
        )


@dataclass
class _Run:
    kernel: Kernel
    effort: Effort
    book: _Book
    note: CrashNote
    watch: Stopwatch
    notify: Notify
    leaders: tuple[str, ...] = ()
    bias: dict[str, float] = field(default_factory=dict)

    def tune(self, case: Case, configs: list[str], flops: float) -> Result:
        runner = SweepRunner(
            self.kernel,
            values(case.shape),
            configs,
            self.watch,
            lambda config: self.note.blaming(self.book.trial(case, config, "fault")),
        )
        runner.faults |= self.book.crashes(case)
        try:
            timings, winner = self._measure(case, runner, flops)
        except DeviceLostError:
            self._log(case, runner, [])
            raise
        self._log(case, runner, [*timings, winner] if winner else timings)
        if winner:
            self.book.file.add(case.key, winner.device, winner.config)
        self._tell(case, runner, winner is not None)
        return _result(case, winner, runner.faults, len(timings), False)

    def _measure(
        self, case: Case, runner: SweepRunner, flops: float
    ) -> tuple[list[log.Trial], log.Trial | None]:
        while True:
            clock = runner.clock
            found = search(runner, self.effort, Hints(self.leaders, self.bias))
            if runner.clock != clock:  # The times of two clocks do not compare.
                continue
            timings = [
                self.book.trial(case, config, "timed", us=found.us(config), clock=clock)
                for config in found.screen
            ]
            if found.winner is None:
                return timings, None
            # The figures to report come from rounds of their own, in which no pick favours luck.
            rivals = [found.winner, runner.heuristic, *([BASELINE] if self.kernel.baseline else [])]
            calls = final_calls(found.us(found.winner))
            samples = runner.time(list(dict.fromkeys(rivals)), _COMPARISON_ROUNDS, calls)
            if found.winner in samples:
                break
        self._learn(found)
        us = {config: median(times) for config, times in samples.items()}
        return timings, self.book.trial(
            *(case, found.winner, "winner"),
            clock=runner.clock,
            us=us[found.winner],
            untuned_us=us.get(runner.heuristic, 0.0),
            baseline_us=us.get(BASELINE, 0.0),
            flops=flops,
        )

    def _learn(self, found: Findings) -> None:
        """Touches only this shape's configs, since every shape may bring its own."""
        earlier = {config: self.bias[config] for config in found.screen if config in self.bias}
        hints = found.hints(Hints(self.leaders, earlier))
        self.leaders = hints.leaders
        self.bias |= hints.bias

    def _log(self, case: Case, runner: SweepRunner, trials: list[log.Trial]) -> None:
        failures = [
            self.book.trial(case, config, kind, message=message)
            for config, (kind, message) in runner.faults.items()
        ]
        log.append(log.path_for(self.book.path), [*trials, *failures])

    def _tell(self, case: Case, runner: SweepRunner, has_winner: bool) -> None:
        place = f"{case.kernel} {case.shape}"
        if runner.why_no_graphs:
            self.notify(f"{place}: timed by the host's clock, because of {runner.why_no_graphs}")
        if runner.faults:
            config, fault = next(iter(runner.faults.items()))
            outcome = f"skipped {len(runner.faults)}" if has_winner else "every config failed"
            self.notify(f"{place}: {outcome}, such as {config}: {excerpt(fault.message, 200)}")


def _result(
    case: Case, winner: log.Trial | None, faults: Mapping[str, Fault], timed: int, resumed: bool
) -> Result:
    us, baseline_us, flops = (winner.us, winner.baseline_us, winner.flops) if winner else (0, 0, 0)
    return Result(
        shape=values(case.shape),
        config=values(winner.config) if winner else None,
        us=us or None,
        baseline_us=baseline_us or None,
        tflops=flops / us / 1e6 if flops and us else None,
        baseline_tflops=flops / baseline_us / 1e6 if flops and baseline_us else None,
        clock=winner.clock or None if winner else None,
        timed=timed,
        failures=dict(faults),
        resumed=resumed,
    )
