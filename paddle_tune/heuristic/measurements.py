"""Measurement logs, as the timed cells that a model learns from or is scored on."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple, cast

from paddle_tune import _core
from paddle_tune.store import log
from paddle_tune.store.cell import Cell
from paddle_tune.store.files import StrPath


class TimedCell(NamedTuple):
    cell: Cell
    device: "_core.DeviceInfo"
    kernel_version: str
    times: dict[str, float]  # Microseconds, for each config that this build can run.

    @property
    def shape(self) -> str:
        return f"{self.cell.n}x{self.cell.k}"


class Measurements(NamedTuple):
    cells: dict[tuple[str, int], list[TimedCell]]  # By variant and compute capability.
    left_out: Counter[str]  # Cells, by cause.


@dataclass
class _Timings:
    kernel_version: str
    us: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    failed: set[str] = field(default_factory=set)


def read_logs(
    paths: Iterable[StrPath], notify: Callable[[str], None] | None = None
) -> Measurements:
    """Where a cell was timed under several versions of the kernels, the last one read counts."""
    timings: dict[tuple[str, Cell], _Timings] = {}
    devices = {}
    for path in paths:
        reader = log.Reader(path)
        for record in reader:
            key = record.device, record.cell
            if key not in timings or timings[key].kernel_version != record.kernel_version:
                timings[key] = _Timings(record.kernel_version)
            # Finals use longer recordings, so their times do not compare with the others'.
            if isinstance(record, log.Timing) and record.stage == "screen":
                timings[key].us[record.config].append(record.us)
            elif isinstance(record, log.Failure):
                timings[key].failed.add(record.config)
        devices.update(reader.devices)
        if notify and reader.skipped_lines:
            notify(f"{path}: skipped {reader.skipped_lines} of its lines as unreadable")

    found = Measurements(defaultdict(list), Counter())
    for (name, cell), each in sorted(timings.items()):
        try:
            if name not in devices:
                raise ValueError(f"no log describes the device {name}")
            timed = _timed_cell(cell, cast("_core.DeviceInfo", devices[name]), each)
        except ValueError as error:
            found.left_out[str(error)] += 1
        else:
            variant = _core.variant(*cell, timed.device)
            found.cells[variant, timed.device["compute_capability"]].append(timed)
    return found


def _timed_cell(cell: Cell, device: "_core.DeviceInfo", timings: _Timings) -> TimedCell:
    times = {
        config: median(samples)
        for config, samples in timings.us.items()
        if config not in timings.failed and not _core.why_unusable(*cell, device, config)
    }
    if len(times) < 2:
        raise ValueError(f"this build can run fewer than two configs timed on {device['name']}")
    return TimedCell(cell, device, timings.kernel_version, times)


def split(cells: Sequence[TimedCell], share: float) -> tuple[list[TimedCell], list[TimedCell]]:
    """The cells to learn from, and those of a share of the shapes, which are held out."""
    shapes = sorted({each.shape for each in cells}, key=_scrambled)
    held_out = set(shapes[: min(math.ceil(round(share * len(shapes), 6)), len(shapes) - 1)])
    return (
        [each for each in cells if each.shape not in held_out],
        [each for each in cells if each.shape in held_out],
    )


def _scrambled(shape: str) -> bytes:
    return hashlib.sha256(shape.encode()).digest()


def timings_of(cells: Iterable[TimedCell]) -> Iterator[tuple[TimedCell, str]]:
    """Each cell with each of its configs: the rows that fitting works on."""
    return ((each, config) for each in cells for config in each.times)
