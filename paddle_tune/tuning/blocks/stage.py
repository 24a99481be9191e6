"""The tuner's part: which batch sizes are left, and the entries that their outcomes give.

The log's winner for an entry lists the M that blocks have decided. So an entry that was logged but
not saved is chosen again, and one that came without its log is left alone.
"""

import os
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from statistics import median

from paddle_tune.errors import InputError
from paddle_tune.store import config_file, files, log, ranges
from paddle_tune.store.files import StrPath
from paddle_tune.store.results import Results, read_results
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning.blocks.plan import Batch, Block, Span
from paddle_tune.tuning.job import BlockFindings, BlockTask, Job, Machine, Outcome, Settings
from paddle_tune.tuning.plan import first_m_of_bucket
from paddle_tune.tuning.records import brief
from paddle_tune.tuning.schedule import Schedule
from paddle_tune.tuning.search import Fault

_MOST_SETBACKS = 3  # On one model of card. Each may cost new processes, or the timeout.


class BlockSchedule(Schedule[Batch]):
    def __init__(
        self,
        block: Block,
        keys: Collection[TuningKey],
        path: StrPath,
        machines: Iterable[Machine],
        settings: Settings,
    ) -> None:
        self.abandoned = 0  # Batch sizes.
        self._settings, file = settings, _read_if_writable(path)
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
            for it in file.failures if file else ():
                winner = winners.get(it.key)
                if winner and _source(it) == ours and it.config not in _configs_of(winner):
                    self._faults[name][f"{it.key.text} {it.config}"] = Fault(it.kind, it.message)
            left[name] = [
                batch
                for batch in block.batches(winners)
                if any(it.m not in winners[it.key].ms_in_blocks for it in batch.spans.values())
            ]
        super().__init__(left)

    def records_of(self, batch: Batch, outcome: Outcome) -> Iterator[log.Record]:
        """Call it once for each outcome: the next one's entries are built on these."""
        machine, found = outcome.machine, outcome.block
        winners, known = self._winners[machine.name], self._faults[machine.name]
        new = {name: it for name, it in outcome.findings.faults.items() if name not in known}
        known |= new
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
        name = outcome.machine.name
        new = (it for key, it in outcome.findings.faults.items() if key not in self._faults[name])
        if outcome.failure or any(it.kind in ("fault", "hang") for it in new):
            self._setbacks[name] += 1
        if self._setbacks[name] >= _MOST_SETBACKS:
            self.abandoned += len(self.queues[name])
            self.queues[name].clear()


def _source(record: log.Record) -> tuple[str, str]:
    return record.device, record.kernel_version


def _configs_of(winner: log.Winner) -> list[str]:
    return [it.config for it in ranges.ranges_of(winner.entry, 1, winner.key.m)]


def _read_if_writable(path: StrPath) -> Results | None:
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
