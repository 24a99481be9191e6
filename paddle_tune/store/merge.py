"""Merging op-config files, and their logs, from several machines."""

import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

from paddle_tune.store import config_file, entry_lines, files, log
from paddle_tune.store.files import StrPath

FOREIGN = "other programs"  # Stands for a device where the lines in question are not ours.

Policy = Literal["last", "first", "error"]


class Conflict(NamedTuple):
    key: str
    device: str
    source: str  # The file that disagrees with those before it.


class Outcome(NamedTuple):
    merged: config_file.Contents | None  # None if conflicts stopped the merge.
    conflicts: list[Conflict]


def merge_files(sources: Sequence[StrPath], output: StrPath, policy: Policy = "last") -> Outcome:
    """What `output` already holds counts as the first source, so that nothing is lost."""
    config_file.check_output(output)
    others = [source for source in sources if os.path.realpath(source) != os.path.realpath(output)]
    is_source = len(others) < len(sources)
    merged: dict[str, str | None] = {}
    conflicts = []
    with files.locked(output):
        if not is_source:
            merged |= config_file.read(output, missing_ok=True).values
        for source in sources:
            for key, value in config_file.read(source).values.items():
                merged[key], devices = _merge_values(merged.get(key), value, policy)
                conflicts += [Conflict(key, device, os.fspath(source)) for device in devices]
        if conflicts and policy == "error":
            return Outcome(None, conflicts)
        config_file.write(output, merged)
        _merge_logs(others, output)
    return Outcome(config_file.index(merged), conflicts)


def _merge_values(old: str | None, new: str | None, policy: Policy) -> tuple[str | None, list[str]]:
    """One key's value, and the devices on which the two sides disagree."""
    if old is None or new is None or old == new:
        return (old if new is None else new), []
    loser, winner = (new, old) if policy == "first" else (old, new)
    losing, winning = entry_lines.configs_in(loser), entry_lines.configs_in(winner)
    devices = [device for device in losing if winning.get(device, losing[device]) != losing[device]]

    # Another program's lines make sense only as a block, so one side's are taken whole.
    blocks = [entry_lines.foreign_text(value) for value in (winner, loser)]
    if all(blocks) and blocks[0].split() != blocks[1].split():
        devices.append(FOREIGN)
    lines = entry_lines.other_lines(loser) + entry_lines.other_lines(winner)
    unreadable = dict.fromkeys(line.strip() for line in lines if entry_lines.is_ours(line))
    others = [blocks[0] or blocks[1], *unreadable]
    return entry_lines.compose(others, losing | winning), devices


def _merge_logs(sources: Sequence[StrPath], output: StrPath) -> None:
    """Carries the measurements along, each once, so that `report` works on the result."""
    target = log.Reader(log.path_for(output), missing_ok=True)
    known = set(target.with_trials())
    for source in sources:
        reader = log.Reader(log.path_for(source), missing_ok=True)
        fresh = [record for record in dict.fromkeys(reader.with_trials()) if record not in known]
        known.update(fresh)
        if fresh or reader.devices:
            log.prepare_for(output)
        for name, facts in reader.devices.items():
            if name not in target.devices:
                target.devices[name] = facts
                log.append(target.path, [], facts)
        log.append(target.path, fresh)
