"""The op-config file: FastDeploy's flat JSON object, with one line of ours for each device."""

import json
import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from paddle_tune.errors import InputError, excerpt
from paddle_tune.store import files, pending, sweep_entry
from paddle_tune.store.cell import KEY_PATTERN, Cell, parse_key
from paddle_tune.store.files import StrPath

DEFAULT_PATH = "fastdeploy_op_configs.json"
LARGEST_FILE = 128 * files.MEBIBYTE
# The bytes of rewriting that one winner pays for: about a millisecond, or 2,000 entries.
REWRITE_PER_WINNER = 256 * 1024

_OUR_NAME = "paddle_tune/"
_OUR_FORMAT = _OUR_NAME + "1"
_OUR_LINE = re.compile(rf"[ \t]*{_OUR_FORMAT}[ \t]+device=(\S+)[ \t]+(\S.*)")

Values = Mapping[str, str | None]
Row = tuple[str, str, str]  # Key, device and config.


class Entry(NamedTuple):
    cell: Cell
    device: str
    config: str


@dataclass(frozen=True)
class Contents:
    """A parsed file. The other fields are views of `values`."""

    values: Values
    rows: list[Row]  # What the core's table takes.
    unreadable: list[str]  # A message for each line that bears our name but cannot be used.
    sweep_rows: list[Row] = field(default_factory=list)  # No op looks these up.

    @cached_property
    def configs(self) -> dict[str, dict[Cell, str]]:
        """By device, then by cell. Built on demand, since a server's start-up does not need it."""
        configs: dict[str, dict[Cell, str]] = defaultdict(dict)
        for key, device, config in self.rows:
            if cell := parse_key(key):
                configs[device][cell] = config
        return dict(configs)

    def entries(self) -> list[Entry]:
        return [
            Entry(cell, device, config)
            for device, configs in self.configs.items()
            for cell, config in configs.items()
        ]


def read(path: StrPath, *, missing_ok: bool = False) -> Contents:
    """Parses a file. With `missing_ok`, an absent or empty one has no entries."""
    return index(_parse(_read_bytes(path, missing_ok), path, missing_ok))


def saved_configs(path: StrPath, keys: Iterable[str], device: str) -> dict[str, str]:
    """The device's config for each key that has one, pending winners included."""
    changes = pending.read(path)  # First, since a rewrite moves them into the file.
    values = _parse(_read_bytes(path, missing_ok=True), path, empty_ok=True)
    configs = {key: configs_in(values.get(key)).get(device) for key in keys}
    for key, owner, config in _still_wanted(changes, values):
        if owner == device and key in configs:
            configs[key] = config
    return {key: config for key, config in configs.items() if config}


def settle(path: StrPath) -> None:
    """Moves into the file the winners that a killed or running tuner has left pending."""
    if os.path.exists(pending.path_for(path)):
        Writer(path).save_rows([])


def index(values: Values) -> Contents:
    rows, unreadable, sweep_rows = [], [], []
    scan = cache(_scan)  # Many cells share a winner.
    for key, value in values.items():
        if not value or _OUR_NAME not in value:
            continue
        configs, problems = scan(value)
        if KEY_PATTERN.fullmatch(key):
            for device, config in configs:
                rows.append((key, device, config))
        elif sweep_entry.parse_key(key):
            for device, config in configs:
                if sweep_entry.parse(config):
                    sweep_rows.append((key, device, config))
                else:
                    problems = [*problems, f"{excerpt(config)} is not of the form NAME=JSON ..."]
        elif configs:
            problems = ["the key is not of the form OP-MxNxK"]
        for problem in problems:
            unreadable.append(f"{excerpt(key, 100)}: {problem}")
    return Contents(values, rows, unreadable, sweep_rows)


def _scan(value: str) -> tuple[list[tuple[str, str]], list[str]]:
    """Each device with its config, and why each other line of ours cannot be read."""
    configs, problems = {}, []
    for line in value.removesuffix("\n").split("\n"):
        if match := _OUR_LINE.match(line):
            configs[match[1]] = match[2].rstrip()
        elif is_ours(line):
            problems.append(_why_unreadable(line.strip()))
    return list(configs.items()), problems


def is_ours(line: str) -> bool:
    return line.lstrip().startswith(_OUR_NAME)


def other_lines(value: str | None) -> list[str]:
    """The lines of a value that are not entries of ours, each with its line end."""
    return [line for line in _lines(value) if not _OUR_LINE.match(line)]


def foreign_text(value: str | None) -> str:
    """What other programs wrote in a value."""
    return "".join(line for line in _lines(value) if not is_ours(line))


def compose(others: list[str], configs: Mapping[str, str]) -> str:
    """A value from other programs' lines and our config for each device.

    Ours come last, because FastDeploy counts lines from a marker of its own.
    """
    ours = [f"{_OUR_FORMAT} device={device} {configs[device]}" for device in sorted(configs)]
    return "".join(part.removesuffix("\n") + "\n" for part in others + ours if part)


def configs_in(value: str | None) -> dict[str, str]:
    """The config for each device in one value."""
    return dict(_scan(value or "")[0])


def check_output(path: StrPath) -> None:
    files.check_writable(path)
    if files.is_stream(path):
        raise InputError(f"the output {path} is not a regular file; name one")


def write(path: StrPath, values: Values) -> None:
    """Replaces the whole file. The caller holds `files.locked(path)`."""
    rows = [_row(key, values[key]) for key in sorted(values)]
    files.replace_file(path, _document(rows), holding_lock=True)


class Writer:
    """Saves entries as they are found, beside other processes that do the same.

    It keeps each key's encoded row. Unless someone else has written since, a save therefore
    parses nothing and encodes only what changed. A run of many winners uses `add` and `close`.
    """

    def __init__(self, path: StrPath) -> None:
        """Raises InputError at once if the file is damaged or cannot be written."""
        check_output(path)
        self.path = os.path.abspath(path)
        self._on_disk: bytes | None = None
        self._values: dict[str, str | None] = {}
        self._keys: list[str] = []
        self._rows: list[bytes] = []
        self._added: list[Row] = []  # Since our last rewrite.
        self._refresh()

    def save(self, entries: Iterable[Entry]) -> None:
        self.save_rows((cell.key, device, config) for cell, device, config in entries)

    def save_rows(self, rows: Iterable[Row]) -> None:
        """Rewrites the file now, with these and every pending winner."""
        rows = [*self._added, *map(_checked, rows)]
        with files.locked(self.path):
            self._refresh()
            self._on_disk = None  # If the save fails, the rows no longer match the disk.
            for row in _still_wanted(pending.read(self.path), self._values) + rows:
                self._put(*row)
            data = _document(self._rows)
            files.replace_file(self.path, data, holding_lock=True)
            self._on_disk, self._added = data, []
            pending.clear(self.path)

    def add(self, key: str, device: str, config: str) -> None:
        """Saves a winner at a cost that does not grow with the file.

        A large file is rewritten only once enough winners share the cost. Until then they are
        pending, which survives a kill too.
        """
        self._added.append(_checked((key, device, config)))
        if len(self._added) * REWRITE_PER_WINNER >= len(self._on_disk or b""):
            self.save_rows([])
            return
        replaces = configs_in(self._values.get(key)).get(device, "")
        with files.locked(self.path):
            pending.append(self.path, pending.Change(key, device, config, replaces))

    def close(self) -> None:
        """Completes the file."""
        try:
            if self._added:
                self.save_rows([])
        except KeyboardInterrupt:  # A second one gives up, and leaves them pending.
            self.save_rows([])
            raise

    def _refresh(self) -> None:
        data = _read_bytes(self.path, missing_ok=True)
        if data != self._on_disk:  # Size and time can stay the same across a save; bytes cannot.
            self._values = _parse(data, self.path, empty_ok=True)
            self._keys = sorted(self._values)
            self._rows = [_row(key, self._values[key]) for key in self._keys]
            self._on_disk = data

    def _put(self, key: str, device: str, config: str) -> None:
        position = bisect_left(self._keys, key)
        if key not in self._values:
            self._keys.insert(position, key)
            self._rows.insert(position, b"")
        old = self._values.get(key)
        self._values[key] = compose(other_lines(old), configs_in(old) | {device: config})
        self._rows[position] = _row(key, self._values[key])


def _can_hold(key: str, device: str, config: str) -> bool:
    mine, is_known = {device: config}, parse_key(key) or sweep_entry.parse_key(key)
    return bool(is_known) and configs_in(compose([], mine)) == mine


def _checked(row: Row) -> Row:
    if not _can_hold(*row):
        raise ValueError(f"{row} could not be read back from an op-config file")
    return row


def _still_wanted(changes: list[pending.Change], values: Values) -> list[Row]:
    """Whoever has since changed an entry, or deleted or emptied the file, has the last word."""
    return [
        (key, device, config)
        for key, device, config, replaces in changes
        if values
        and configs_in(values.get(key)).get(device, "") == replaces
        and _can_hold(key, device, config)
    ]


def _lines(value: str | None) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", value or "")


def _why_unreadable(line: str) -> str:
    version = line.split()[0]
    if version != _OUR_FORMAT:
        return f"this release reads {_OUR_FORMAT}, not {excerpt(version)}; upgrade paddle_tune"
    return f"{excerpt(line)} is not of the form '{_OUR_FORMAT} device=NAME CONFIG'"


def _read_bytes(path: StrPath, missing_ok: bool) -> bytes:
    if missing_ok and not os.path.exists(path):
        return b""
    return files.read_bytes(path, LARGEST_FILE)


def _parse(data: bytes, path: StrPath, empty_ok: bool) -> dict[str, str | None]:
    if empty_ok and not data:
        return {}
    text = files.decode(data, path)
    values = files.parse_json(text, path)
    if values is None:  # How a C++ JSON library writes a table that has no entry.
        return {}
    expected = "an op-config file is one JSON object of strings"
    if not isinstance(values, dict):
        raise InputError(f"{path}, line 1: {expected}, not {excerpt(values)}")
    for key, value in values.items():
        if value is not None and not isinstance(value, str):
            raise InputError(
                f"{path}, line {files.line_of_key(text, key)}: {expected}, "
                f"but {excerpt(key)} holds {excerpt(value)}"
            )
    return values


def _row(key: str, value: str | None) -> bytes:
    return f"    {json.dumps(key)}: {json.dumps(value)}".encode()


def _document(rows: list[bytes]) -> bytes:
    return b"{\n%b\n}\n" % b",\n".join(rows) if rows else b"{}\n"
