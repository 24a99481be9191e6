"""The tuner's part: which batch sizes are left, and the entries that their outcomes give.

The log's winner for an entry lists the M that blocks have decided. So an entry that was logged but
not saved is chosen again, and one that came without its log is left alone.
"""

import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from statistics import median

from paddle_tune.errors import InputError
from paddle_tune.store import config_file, files, log, ranges
from paddle_tune.store.files import StrPath
from paddle_tune.store.results import Results, read_results
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning.blocks.failures import IN_A_BLOCK, BlockFailures, configs_of
from paddle_tune.tuning.blocks.plan import Batch, Block, Span
from paddle_tune.tuning.job import BlockFindings, BlockTask, Job, Machine, Outcome, Settings
from paddle_tune.tuning.plan import first_m_of_bucket
from paddle_tune.tuning.records import brief
from paddle_tune.tuning.schedule import Schedule
from paddle_tune.tuning.search import CRASHES, Fault

_MOST_SETBACKS = 3  # On one model of card. Each may cost new processes, or the timeout.


class BlockSchedule(Schedule[Batch]):
    """It stops when a stored config fails, since that must be replaced first."""

    def __init__(
        self,
        block: Block,
        keys: Collection[TuningKey],
        path: StrPath,
        machines: Collection[Machine],
        settings: Settings,
    ) -> None:
        self.abandoned = 0  # Batch sizes.
        self.has_stopped = self.has_new_failures = False
        self._block, self._settings, file = block, settings, read_if_writable(path)
        self.failures = BlockFailures(file, machines)
        self._winners: dict[str, dict[TuningKey, log.Winner]] = {}
        self._faults: dict[str, dict[str, Fault]] = {}
        self._setbacks: dict[str, int] = {}
        wanted, left = set(keys), {}
        for machine in machines:
            name, ours = machine.name, (machine.name, machine.kernel_version)
            winners = self._winners[name] = {
                it.key: it.measured
                for it in (file.results if file else ())
                if it.key in wanted and it.measured and _source(it.measured) == ours
            }
            self._setbacks[name], self._faults[name] = 0, {}
            stored = _stored_names(winners.values())
            for it in file.failures if file else ():
                config = f"{it.key.text} {it.config}"
                if it.key in winners and _source(it) == ours and config not in stored:
                    self._faults[name][config] = Fault(it.kind, it.message)
            for key in winners:
                for config, fault in self.failures.of(name, key).items():
                    self._faults[name][f"{key.text} {config}"] = fault
            left[name] = _undecided(block, {key: it.ms_in_blocks for key, it in winners.items()})
        super().__init__(left)

    def count_after(self, device: str, tuned: Collection[TuningKey]) -> int:
        """The batch sizes that would be left once these keys had new winners."""
        decided = {key: it.ms_in_blocks for key, it in self._winners[device].items()}
        return len(_undecided(self._block, decided | {key: [] for key in tuned}))

    def records_of(self, batch: Batch, outcome: Outcome) -> Iterator[log.Record]:
        """Call it once for each outcome: the next one's entries are built on these."""
        machine, found = outcome.machine, outcome.block
        winners, known = self._winners[machine.name], self._faults[machine.name]
        new = self._new_faults(outcome)
        known |= new
        self.has_new_failures |= any(it.message.startswith(IN_A_BLOCK) for it in new.values())
        for span in batch.spans.values():
            for name, (kind, message) in new.items():
                if (config := name.removeprefix(f"{span.key.text} ")) != name:
                    yield log.Failure(
                        key=span.key,
                        device=machine.name,
                        driver=machine.driver,
                        kernel_version=machine.kernel_version,
                        config=config,
                        kind=kind,
                        message=message,
                    )
            if found:
                winners[span.key] = _revised(winners[span.key], span, batch.tokens, found)
                yield winners[span.key]

    def _job(self, device: str, task: Batch) -> Job:
        entries = {it.key: self._winners[device][it.key].entry for it in task.spans.values()}
        faults, block = dict(self._faults[device]), BlockTask(task, entries)
        return Job(next(iter(entries)), self._settings, faults=faults, block=block)

    def _learn(self, outcome: Outcome) -> None:
        name, new = outcome.machine.name, self._new_faults(outcome)
        in_block = {config for config, it in new.items() if it.message.startswith(IN_A_BLOCK)}
        if in_block and in_block & _stored_names(self._winners[name].values()):
            self.has_stopped = True
        if outcome.failure or any(it.kind in CRASHES for it in new.values()):
            self._setbacks[name] += 1
        if self.has_stopped or self._setbacks[name] >= _MOST_SETBACKS:
            self.abandoned += len(self.queues[name])
            self.queues[name].clear()

    def _new_faults(self, outcome: Outcome) -> dict[str, Fault]:
        """A crashed worker cannot say where it was, so that is added here."""
        return {
            name: Fault(kind, IN_A_BLOCK * (kind in CRASHES) + message)
            for name, (kind, message) in outcome.findings.faults.items()
            if name not in self._faults[outcome.machine.name]
        }


def _undecided(block: Block, decided: Mapping[TuningKey, list[int]]) -> list[Batch]:
    return [
        batch
        for batch in block.batches(decided)
        if any(it.m not in decided[it.key] for it in batch.spans.values())
    ]


def _source(record: log.Record) -> tuple[str, str]:
    return record.device, record.kernel_version


def _stored_names(winners: Iterable[log.Winner]) -> set[str]:
    return {f"{it.key.text} {config}" for it in winners for config in configs_of(it.entry, it.key)}


def read_if_writable(path: StrPath) -> Results | None:
    """A file whose keys are all tuned may well be read-only, and is good as it is."""
    if not (os.path.isfile(path) and os.path.isfile(log.path_for(path))):
        return None
    try:
        config_file.check_output(path)
        files.check_writable(log.path_for(path))
        return read_results(path)
    except InputError:
        return None


def _revised(winner: log.Winner, span: Span, tokens: int, found: BlockFindings) -> log.Winner:
    winner = replace(
        winner,
        time=round(time.time(), 3),
        in_blocks=" ".join(map(str, sorted({*winner.ms_in_blocks, span.m}))),
        tokens=tokens,
        block_us=brief(found.us),
        block_untuned_us=brief(found.untuned_us),
    )
    if not (pick := found.picks.get(span.key)):
        return winner
    chosen = ranges.Range(span.first_m, span.m, pick.config)
    parts = ranges.with_range(winner.entry, first_m_of_bucket(span.key.m), span.key.m, chosen)
    entry = ranges.text_of(parts) if len(parts) > 1 else ""
    winner = replace(winner, config=parts[-1].config, ranges=entry, bucket_speedup=0.0)
    if not pick.alone:
        return winner
    us, untuned_us = (
        median(pick.alone.get(it, [0])) for it in (pick.config, winner.untuned_config)
    )
    return replace(winner, us=brief(us), untuned_us=brief(untuned_us))
