"""One run of the tuner: what is left to do, the workers that do it, and the saving."""

import math
import sys
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from paddle_tune import _core
from paddle_tune.errors import InputError, excerpt
from paddle_tune.printing import counted
from paddle_tune.store import config_file, files, log, signals
from paddle_tune.store.config_file import Entry, Output
from paddle_tune.store.files import StrPath
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning.blocks.failures import IN_A_BLOCK, BlockFailures
from paddle_tune.tuning.blocks.plan import Block
from paddle_tune.tuning.blocks.stage import BlockSchedule, read_if_writable
from paddle_tune.tuning.job import Machine, Outcome, Settings, Worker, WorkerLostError
from paddle_tune.tuning.local_worker import LocalWorker
from paddle_tune.tuning.plan import stand_ins
from paddle_tune.tuning.records import facts_of, records_of
from paddle_tune.tuning.schedule import KeySchedule, Schedule
from paddle_tune.tuning.search import CRASHES, Fault

Notify = Callable[[str], None]
_Task = TypeVar("_Task")
_MOST_PASSES = 4  # Each after the first replaces stored configs that failed in a block.


@dataclass
class Summary:
    results: list[log.Winner] = field(default_factory=list)
    failed: list[tuple[TuningKey, Fault]] = field(default_factory=list)  # Keys with no winner.
    failed_configs: int = 0
    already_tuned: int = 0
    unfinished: int = 0  # Keys that the budget did not reach.
    # Batch sizes at which a model's block was tuned, failed, or was not reached. In the last two
    # cases its keys keep the configs that won alone.
    blocks: int = 0
    failed_blocks: int = 0
    unfinished_blocks: int = 0
    crashes: list[str] = field(default_factory=list)  # Of blocks, that no other config cured.


def print_notice(message: str) -> None:
    if sys.stderr:  # None in a process that was started without it.
        print(message, file=sys.stderr)


def resolve_device(choice: str = "auto", notify: Notify = print_notice) -> list[int]:
    """Every visible GPU, or the CPU."""
    if choice not in ("auto", "gpu", "cpu"):
        raise InputError(f"the device is {excerpt(choice)}; use auto, gpu or cpu")
    if choice != "cpu":
        if gpus := list(range(_core.gpu_count())):
            return gpus
        if choice == "gpu":
            raise RuntimeError(f"there is no GPU to tune on: {_core.why_no_gpu()}")
        notify(f"no GPU ({_core.why_no_gpu()}), so tuning the CPU kernels")
    return [_core.CPU]


@contextmanager
def local_workers(devices: Iterable[int]) -> Iterator[list[Worker]]:
    with ExitStack() as stack:
        yield [stack.enter_context(closing(LocalWorker(device))) for device in devices]


def deadline_in(budget: float | None) -> float:
    return math.inf if budget is None else time.monotonic() + budget


def most_valuable_first(keys: Iterable[TuningKey]) -> list[TuningKey]:
    """A server spends most steps on few tokens, where tuning also gains most and costs least."""
    return sorted(keys, key=lambda key: (key.m, -key.n * key.k, key.op, key.n))


def untuned(keys: Iterable[TuningKey], output: Output, machine: Machine) -> list[TuningKey]:
    """The keys whose calls would find no entry that this device can use."""

    def is_served(key: TuningKey) -> bool:
        if _core.why_unsupported(key.op, key.n, key.k, machine.info):
            return False
        entries = [key] if output.config(key.text, machine.name) else stand_ins(key, machine.is_cpu)
        configs = (output.config(entry.text, machine.name) for entry in entries)
        return any(it and not _core.why_unusable(*key, machine.info, it) for it in configs)

    return [key for key in keys if not is_served(key)]


@dataclass
class Session:
    workers: Sequence[Worker]
    settings: Settings = field(default_factory=Settings)
    deadline: float = math.inf  # By time.monotonic().
    progress: bool = False
    notify: Notify = print_notice

    def tune(
        self,
        keys: Iterable[TuningKey],
        output: Output | StrPath,
        *,
        force: bool = False,
        block: Block | None = None,
    ) -> Summary:
        """Tunes each key once for each device model, and saves the winners as they come.

        With a `block`, it then chooses again among the configs of those keys that the block calls.
        An entry whose config fails there is removed, and its key is tuned without that config.
        """
        if not isinstance(output, Output):
            output = Output(output)
        keys = most_valuable_first(set(keys))
        machines = list({it.machine.name: it.machine for it in self.workers}.values())
        output.settle()
        failures = self._remove_unsafe(output, machines) if block else BlockFailures()
        left = {it.name: keys if force else untuned(keys, output, it) for it in machines}
        summary = Summary(already_tuned=sum(len(keys) - len(each) for each in left.values()))
        for _ in range(_MOST_PASSES):
            for key, device, _config in failures.unsafe:
                left[device] = most_valuable_first({*left[device], key})
            if any(left.values()):  # A complete file may well be read-only.
                config_file.check_output(output.name)
                with signals.as_interrupts(), closing(output):
                    self._measure(left, log.prepare_for(output.name), summary, failures, output)
            if not block:
                return summary
            schedule = BlockSchedule(block, keys, output.name, machines, self.settings)
            self._choose_in_blocks(schedule, output, summary)
            if not schedule.has_new_failures:
                return summary
            failures, left = self._remove_unsafe(output, machines), {name: [] for name in left}
            if not (failures.unsafe or schedule.has_stopped):
                return summary
        names = ", ".join(it.key.text for it in failures.unsafe[:1]) or "the model"
        summary.crashes.append(f"one config after another failed in a block, last for {names}")
        return summary

    def collect(self, keys: Iterable[TuningKey], log_path: StrPath) -> Summary:
        """Only measures and logs."""
        keys = list(dict.fromkeys(keys))
        files.check_writable(log_path)
        left, summary = {worker.machine.name: keys for worker in self.workers}, Summary()
        self._measure(left, log_path, summary, BlockFailures())
        return summary

    def _remove_unsafe(self, output: Output, machines: Collection[Machine]) -> BlockFailures:
        """At once, so that they are not served even if this run gets no further."""
        failures = BlockFailures(read_if_writable(output.name), machines)
        if failures.unsafe:
            output.save_rows([], removed=[(it.key.text, it.device) for it in failures.unsafe])
            key, device, config = failures.unsafe[0]
            self.notify(
                f"removed {counted(len(failures.unsafe), 'entry', 'entries')} whose config fails "
                f"in a block, such as {key.text} with {config}: "
                + failures.of(device, key)[config].message.removeprefix(IN_A_BLOCK)
            )
        return failures

    def _measure(
        self,
        keys: dict[str, list[TuningKey]],
        log_path: StrPath,
        summary: Summary,
        failures: BlockFailures,
        writer: Output | None = None,
    ) -> None:
        schedule = KeySchedule(keys, self.settings, failures.by_shape)
        removed = {(it.key, it.device) for it in failures.unsafe}
        summary.results = [it for it in summary.results if (it.key, it.device) not in removed]
        described: set[str] = set()
        with closing(self._run(schedule, "key")) as outcomes:
            for _, outcome, notify in outcomes:
                name, records = outcome.machine.name, list(records_of(outcome))
                # The log comes first: a rerun would not bring back the timings of a saved key.
                log.append(log_path, records, None if name in described else facts_of(outcome))
                described.add(name)
                if writer and (entry := outcome.findings.entry):
                    writer.add(outcome.key.text, name, entry)
                summary.results += [each for each in records if isinstance(each, log.Winner)]
                _note_trouble(outcome, summary, notify)
        summary.unfinished += schedule.left

    def _choose_in_blocks(self, schedule: BlockSchedule, output: Output, summary: Summary) -> None:
        summary.blocks, summary.failed_blocks, summary.crashes = 0, 0, []  # Of an earlier pass.
        try:
            if schedule.left:
                self._save_blocks(schedule, output, summary)
        except WorkerLostError as error:  # The file is complete without this stage.
            self.notify(f"the blocks keep the configs that won alone: {error}")
        summary.unfinished_blocks = schedule.left
        summary.failed_blocks += schedule.abandoned

    def _save_blocks(self, schedule: BlockSchedule, output: Output, summary: Summary) -> None:
        with signals.as_interrupts(), closing(self._run(schedule, "block")) as outcomes:
            for batch, outcome, notify in outcomes:
                records = list(schedule.records_of(batch, outcome))
                winners = [it for it in records if isinstance(it, log.Winner)]
                log.append(log.path_for(output.name), records)
                if outcome.block and outcome.block.picks:
                    output.save(Entry(it.key, it.device, it.entry) for it in winners)
                summary.failed_configs += len(records) - len(winners)
                if not outcome.failure:
                    summary.blocks += 1
                    continue
                summary.failed_blocks += 1
                name, (kind, message) = f"the block of {batch.tokens} tokens", outcome.failure
                if kind in CRASHES:
                    called = ", ".join(it.key.text for it in batch.spans.values())
                    summary.crashes.append(f"{name} failed ({message}); it calls {called}")
                elif not schedule.has_stopped:
                    notify(f"{name} keeps the configs that won alone: {message}")

    def _run(
        self, schedule: Schedule[_Task], unit: str
    ) -> Generator[tuple[_Task, Outcome, Notify], None, None]:
        """Each outcome comes with a way to speak that spares the progress bar."""
        from tqdm import tqdm  # Workers import this package too, and should start quickly.

        hidden = not (self.progress and sys.stderr)

        def notify(message: str) -> None:
            with tqdm.external_write_mode(sys.stderr):
                self.notify(message)

        with (
            tqdm(total=schedule.left, unit=unit, disable=hidden, mininterval=0.5) as bar,
            closing(schedule.run(self.workers, self.deadline, notify)) as outcomes,
        ):
            for task, outcome in outcomes:
                yield task, outcome, notify
                bar.update()


def _note_trouble(outcome: Outcome, summary: Summary, notify: Notify) -> None:
    summary.failed_configs += len(outcome.findings.faults)
    if outcome.notice:
        notify(f"warning: {outcome.notice}")
    if outcome.failure:
        summary.failed.append((outcome.key, outcome.failure))
        notify(f"skipped {outcome.key.text}: {outcome.failure.message}")
