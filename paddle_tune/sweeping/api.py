"""`paddle_tune.sweep`: what is left to do, the search of each shape, and the saving."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from paddle_tune.errors import InputError, excerpt
from paddle_tune.store import config_file, log, signals, sweep_entry
from paddle_tune.store.files import StrPath
from paddle_tune.store.sweep_entry import Case, Parameters, values
from paddle_tune.sweeping.book import Book, Result, result_of
from paddle_tune.sweeping.crash_note import CrashNote
from paddle_tune.sweeping.frameworks import choose_device
from paddle_tune.sweeping.kernel import Kernel, Space, expand
from paddle_tune.sweeping.lookup import DEFAULT_PATH
from paddle_tune.sweeping.runner import BASELINE, SweepRunner
from paddle_tune.sweeping.stopwatch import DeviceLostError, OnStream, Stopwatch, stopwatch_on
from paddle_tune.tuning.job import Machine
from paddle_tune.tuning.search import (
    EXHAUSTIVE,
    Effort,
    Findings,
    Hints,
    final_calls,
    search,
)
from paddle_tune.tuning.session import Notify, print_notice

# A longer screen than the ops', which have a cost model to put the likely winners first.
_EFFORT = Effort(40_000, 2, 100, 10_000, 3)
_COMPARISON_ROUNDS = 7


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
    Without a reference, configs that disagree are an error. With one, saved winners are checked.
    A config that crashes, or hangs for `timeout` seconds, ends this process; a rerun skips it.

    shapes, configs: a list of dicts, or a dict of lists for every combination. Values are
        numbers, strings, bools, None or tuples. `configs` may be a function of the shape. The
        first config stays unless another is clearly faster.
    build: its callable may return a tuple of outputs. Zero any accumulator, and fix any seed.
    inputs: returns a new tuple of arguments at each call.
    reference: returns the right output, which must be finite, and may be NumPy's.
    baseline, flops: a rival to check and time, and a shape's work, for TFLOPS figures.
    tolerance: of the relative error, in norm and in largest value. Integers must match exactly.
    output: the file, which can hold many kernels.
    version: change it with the kernel, to tune again and retry configs that crashed.
    force: tunes saved shapes again, as after adding configs.
    exhaustive: times every config, not only those that fit the search's time.
    device: "gpu", "cpu" or an ordinal. "auto" is torch's current GPU, else GPU 0, else the CPU.
    on_stream: takes a CUDA stream's handle, and returns a context manager that launches on it.
        That stream and a buffer of three times the L2 cache stay until the process ends.
    notify: receives the notices in place of stderr.

    Each result has `shape`, `config` (None if all failed), `us`, `tflops`, `baseline_us`,
    `baseline_tflops`, `clock`, `timed`, `failures` and `resumed`.
    """
    sweep_entry.check_name(name, "the kernel's name")
    optional = {"inputs": inputs, "reference": reference, "baseline": baseline, "flops": flops}
    _check_arguments(build, optional | {"on_stream": on_stream}, tolerance, timeout)
    spaces = _spaces(name, shapes, configs)
    work = {case: float(flops(values(case.shape))) if flops else 0.0 for case in spaces}
    ordinal = choose_device(device)
    book = Book(os.path.abspath(output), Machine.here(ordinal), str(version))
    results = {} if force else book.resumed(spaces)
    is_full = len(results) == len(spaces)
    if is_full and not reference:
        return list(results.values())
    with ExitStack() as stack:
        stack.enter_context(signals.as_interrupts())
        note = None
        if not is_full or _can_write(book.path):  # A full file may be read-only.
            config_file.check_output(book.path)
            log.prepare_for(book.path)
            stack.enter_context(closing(book.file))
            note = stack.enter_context(closing(CrashNote(book.path, timeout)))
        kernel = Kernel(build, inputs, reference, baseline, tolerance, on_stream is not None)
        watch = stack.enter_context(stopwatch_on(ordinal, on_stream))
        run = _Run(kernel, EXHAUSTIVE if exhaustive else _EFFORT, book, note, watch, notify)
        for case, candidates in spaces.items():
            runner = run.runner(case, candidates)
            if case not in results or (reference and not run.confirm(case, runner)):
                results[case] = run.tune(case, runner, work[case])
    return [results[case] for case in spaces]


def _can_write(path: str) -> bool:
    try:
        config_file.check_output(path)
        log.prepare_for(path)
    except (InputError, OSError):
        return False
    return True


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


@dataclass
class _Run:
    kernel: Kernel
    effort: Effort
    book: Book
    note: CrashNote | None
    watch: Stopwatch
    notify: Notify
    leaders: tuple[str, ...] = ()
    bias: dict[str, float] = field(default_factory=dict)

    def runner(self, case: Case, configs: list[str]) -> SweepRunner:
        def blaming(config: str) -> AbstractContextManager[None]:
            trial = self.book.trial(case, config, "fault")
            return self.note.blaming(trial) if self.note else nullcontext()

        runner = SweepRunner(self.kernel, values(case.shape), configs, self.watch, blaming)
        runner.faults |= self.book.crashes(case)
        return runner

    def confirm(self, case: Case, runner: SweepRunner) -> bool:
        """Whether the saved winner may stay. It may have been saved without this reference."""
        config = self.book.saved[case.key]
        try:
            if config not in runner.faults and runner.check(config):
                return True
        except DeviceLostError:
            if self.note:
                self._log(case, runner, [])
            raise
        kind, message = runner.faults[config]
        place = f"{case.kernel} {case.shape}: the saved config {config}"
        if kind not in ("wrong", "fault"):  # A lack of memory, say, is no reason to lose a winner.
            self.notify(f"{place} could not be checked: {excerpt(message, 200)}")
            return True
        self.notify(f"{place} failed, so the shape is tuned again: {excerpt(message, 200)}")
        self.book.forget(case)
        return False

    def tune(self, case: Case, runner: SweepRunner, flops: float) -> Result:
        try:
            timings, winner = self._measure(case, runner, flops)
        except DeviceLostError:
            self._log(case, runner, [])
            raise
        self._log(case, runner, [*timings, winner] if winner else timings)
        if winner:
            self.book.file.add(case.key, winner.device, winner.config)
        elif (
            fault := runner.faults.get(self.book.saved.get(case.key, ""))
        ) and fault.kind == "wrong":
            self.book.forget(case)
        self._tell(case, runner, winner is not None)
        return result_of(case, winner, runner.faults, len(timings), False)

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
