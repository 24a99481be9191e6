"""The measurement log: one JSON object a line, only ever appended to."""

import json
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from typing import Any

from paddle_tune.store import files, sweep_entry
from paddle_tune.store.files import StrPath
from paddle_tune.store.tuning_key import TuningKey, parse_key

FORMAT = "paddle_tune.log/1"
LONGEST_LINE = files.LONGEST_LINE
_LONGEST_MESSAGE = 2000


def _now() -> float:
    return round(time.time(), 3)


@dataclass(frozen=True, kw_only=True, slots=True)
class Record:
    """What every line says, so that each stands alone."""

    key: TuningKey
    device: str
    driver: str
    kernel_version: str
    config: str  # Empty in a failure of the whole key.
    time: float = field(default_factory=_now)  # Unix seconds.


@dataclass(frozen=True, kw_only=True, slots=True)
class Timing(Record):
    us: float
    runs: int = 1
    # Or "final": timed again, interleaved with the other finalists. Or "between": below the limit.
    stage: str = "screen"
    m: int = 0  # Of a timing between the bucket limits.
    predicted_us: float = 0.0  # By the heuristic, so that a replay ranks as the run did.


@dataclass(frozen=True, kw_only=True, slots=True)
class Failure(Record):
    kind: str  # "wrong", "fault", "hang", "memory" or "error".
    message: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Winner(Record):
    """A checked config, saved in the op-config file. A figure that is unknown is 0."""

    us: float
    untuned_config: str = ""
    untuned_us: float = 0.0
    flops: float = 0.0
    bytes: float = 0.0
    peak_flops_per_second: float = 0.0
    peak_bytes_per_second: float = 0.0
    ranges: str = ""  # The whole entry, if it holds more than `config`.
    bucket_speedup: float = 0.0  # Over untuned calls, across the bucket: a geometric mean.
    in_blocks: str = ""  # Each M whose config was chosen in a model's block, as "24 32".
    # The latest of those blocks: its batch size, and its time with and without tuning.
    tokens: int = 0
    block_us: float = 0.0
    block_untuned_us: float = 0.0

    @property
    def ms_in_blocks(self) -> list[int]:
        return [int(m) for m in re.findall(r"[0-9]{1,9}", self.in_blocks)]

    @property
    def entry(self) -> str:
        return self.ranges or self.config


@dataclass(frozen=True, kw_only=True, slots=True)
class Trial:
    """What a sweep found out about one config of a user's kernel. An unknown figure is 0."""

    key: str
    device: str
    driver: str
    kernel_version: str  # The user's own.
    config: str  # Or "baseline".
    status: str  # "timed", "winner", or the kind of a failure.
    time: float = field(default_factory=_now)
    message: str = ""
    clock: str = ""  # "graph" or "host".
    us: float = 0.0
    untuned_us: float = 0.0  # Of the first config.
    baseline_us: float = 0.0
    flops: float = 0.0

    @property
    def failed(self) -> bool:
        return self.status not in ("timed", "winner")


_TYPES: dict[str, type[Record | Trial]] = {
    "timing": Timing,
    "failure": Failure,
    "winner": Winner,
    "trial": Trial,
}


def path_for(config_path: StrPath) -> str:
    """Beside the file that a link points to, unless the link already has a log of its own."""
    beside = f"{os.fspath(config_path)}.log.jsonl"
    if os.path.islink(config_path) and not os.path.exists(beside):
        return f"{os.path.realpath(config_path)}.log.jsonl"
    return beside


def prepare_for(config_path: StrPath) -> str:
    """The path of a log that can be added to. A new one is open to the users of its file."""
    path = path_for(config_path)
    files.check_writable(path)
    files.create_like(path, config_path)
    return path


def append(
    path: StrPath, records: Iterable[Record | Trial], device_info: Mapping[str, Any] | None = None
) -> None:
    """Adds the records in one write, on a new line even if the last writer was cut off.

    `device_info`, the core's facts about their device, lets others model it without having it.
    """
    if data := encode(records, device_info):
        files.append_lines(path, data.decode())


def encode(
    records: Iterable[Record | Trial], device_info: Mapping[str, Any] | None = None
) -> bytes:
    lines = [{"type": "device", **device_info}] if device_info else []
    lines += map(_encode, records)
    return "".join(
        json.dumps({"format": FORMAT} | line, separators=(",", ":")) + "\n" for line in lines
    ).encode()


class Reader:
    """Streams a log's records, oldest first. Torn, damaged and newer lines are only counted."""

    def __init__(self, path: StrPath, *, missing_ok: bool = False) -> None:
        self.path = path
        self.skipped_lines = 0
        self.devices: dict[str, dict[str, Any]] = {}  # The latest facts so far, by name.
        self._missing_ok = missing_ok

    def __iter__(self) -> Iterator[Record]:
        return (record for record in self.with_trials() if isinstance(record, Record))

    def with_trials(self) -> Iterator[Record | Trial]:
        self.skipped_lines = 0
        for line in files.read_lines(self.path, missing_ok=self._missing_ok):
            if line.isspace():
                continue
            try:
                record = self._decode(json.loads(line))
            except (ValueError, OverflowError, RecursionError):
                self.skipped_lines += 1
                continue
            if record:
                yield record

    def _decode(self, line: Any) -> Record | Trial | None:
        if not isinstance(line, dict) or line.pop("format", None) != FORMAT:
            raise ValueError("another format")
        line_type = str(line.pop("type", None))
        if line_type == "device" and isinstance(line.get("name"), str):
            self.devices[line["name"]] = line
            return None
        return _decode_record(line_type, line)


@cache
def _schema(type_name: str) -> list[tuple[str, Any, bool]]:
    """The name, type and need of each plain field."""
    return [
        (item.name, item.type, item.default is MISSING and item.default_factory is MISSING)
        for item in fields(_TYPES[type_name])
        if item.type is not TuningKey
    ]


def _encode(record: Record | Trial) -> dict[str, Any]:
    type_name = type(record).__name__.lower()
    text = record.key if isinstance(record, Trial) else record.key.text
    line = {"type": type_name, "key": text}
    line |= {name: kind(getattr(record, name)) for name, kind, _ in _schema(type_name)}
    if isinstance(record, (Failure, Trial)):
        line["message"] = record.message[:_LONGEST_MESSAGE]
    return line


def _decode_record(line_type: str, line: dict[str, Any]) -> Record | Trial:
    record_type, key = _TYPES.get(line_type), str(line.get("key"))
    subject = sweep_entry.parse_key(key) if record_type is Trial else parse_key(key)
    if record_type is None or subject is None:
        raise ValueError("another type of record")
    values: dict[str, Any] = {"time": 0.0}
    for name, kind, required in _schema(line_type):
        value = line.get(name)
        if value is None and not required:
            continue
        if not (isinstance(value, str) if kind is str else _is_amount(value)):
            raise ValueError(name)
        values[name] = kind(value)
    if record_type is Trial:
        return Trial(**values)
    if values.get("us") == 0:
        raise ValueError("no call takes no time")
    values["key"] = subject
    return record_type(**values)


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf
