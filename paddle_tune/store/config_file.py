"""The op-config file: FastDeploy's flat JSON object, with one line of ours for each device."""

import json
import math
import os
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

from paddle_tune.errors import InputError, excerpt
from paddle_tune.store import files, pending, sweep_entry
from paddle_tune.store.entry_lines import (
    OUR_NAME,
    compose,
    configs_in,
    scan,
    with_config,
    without_device,
)
from paddle_tune.store.files import StrPath
from paddle_tune.store.tuning_key import KEY_PATTERN, TuningKey, parse_key

DEFAULT_PATH = "fastdeploy_op_configs.json"
LARGEST_FILE = 128 * files.MEBIBYTE
# The bytes of rewriting that one winner pays for: about a millisecond, or 2,000 entries.
REWRITE_PER_WINNER = 256 * 1024
_LONGEST_HOLD_SECONDS = 1.0
_LEAST_LOCK_SECONDS = 1.0  # Enough for another writer's save, even after a deadline.

Values = Mapping[str, str | None]
Row = tuple[str, str, str]  # Key, device and config.


class Entry(NamedTuple):
    key: TuningKey
    device: str
    config: str


@dataclass(frozen=True)
class Contents:
    """A parsed file. The other fields are views of `values`."""

    values: Values
    rows: list[Row]  # What the core's table takes.
    unreadable: list[str]  # A message for each line that bears our name but cannot be used.
    sweep_rows: list[Row] = field(default_factory=list)  # No op looks these up.
    data: bytes = field(default=b"", compare=False, repr=False)  # The file as it was read.
    pending: int = 0  # How many of the entries are only in the pending list.

    @cached_property
    def configs(self) -> dict[str, dict[TuningKey, str]]:
        """By device, then by key. Built on demand, since a server's start-up does not need it."""
        configs: dict[str, dict[TuningKey, str]] = defaultdict(dict)
        for text, device, config in self.rows:
            if key := parse_key(text):
                configs[device][key] = config
        return dict(configs)

    def entries(self) -> list[Entry]:
        return [
            Entry(key, device, config)
            for device, configs in self.configs.items()
            for key, config in configs.items()
        ]


def read(path: StrPath, *, missing_ok: bool = False) -> Contents:
    """Parses a file and its pending list. With `missing_ok`, an absent or empty one is no error."""
    changes = pending.read(path)  # First, since a save moves them into the file.
    data = _read_bytes(path, missing_ok)
    values = _parse(data, path, missing_ok)
    taken = _take_in(changes, values)
    return replace(index(values), data=data, pending=taken)


def settle(path: StrPath) -> None:
    Output(path).settle()


def index(values: Values) -> Contents:
    rows, unreadable, sweep_rows = [], [], []
    scanned = cache(scan)  # Many keys share a winner.
    for key, value in values.items():
        if not value or OUR_NAME not in value:
            continue
        configs, problems = scanned(value)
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


def check_output(path: StrPath) -> None:
    files.check_writable(path)
    files.check_regular(path)


def write(path: StrPath, values: Values) -> None:
    """Replaces the whole file. The caller holds `files.locked(path)`."""
    rows = [_row(key, values[key]) for key in sorted(values)]
    files.replace_file(path, _document(rows), holding_lock=True)
    pending.clear(path)


class Output:
    """The file that a run consults and adds to, beside other processes that do the same.

    It is parsed once, and again only after someone else has written. A save encodes only what
    changed. Nothing is written, so the file may be read-only, until there is a winner to save.
    """

    def __init__(self, path: StrPath, deadline: float = math.inf) -> None:
        """Waits for another writer hardly past `deadline`, which is by `time.monotonic()`."""
        files.check_regular(path)
        self.name, self.path = path, os.path.abspath(path)
        self._deadline = deadline
        self._on_disk: bytes | None = None
        self._values: dict[str, str | None] = {}
        self._keys: list[str] = []
        self._rows: list[bytes] = []  # For `_keys`. Both are empty until a save needs them.
        self._held: list[Row] = []  # Winners since the last save.
        self._saved_at = time.monotonic()
        self.refresh()

    def refresh(self) -> None:
        changes = pending.read(self.path)
        data = _read_bytes(self.path, missing_ok=True)
        if data != self._on_disk:  # Size and time can stay the same across a save; bytes cannot.
            self._values, self._on_disk = _parse(data, self.name, empty_ok=True), data
            self._keys, self._rows = [], []
        if _take_in(changes, self._values):
            self._keys, self._rows = [], []

    def config(self, key: str, device: str) -> str | None:
        return configs_in(self._values.get(key)).get(device)

    def contents(self) -> Contents:
        return index(self._values)

    def settle(self) -> None:
        """Moves a pending list into the file, if that can be done at once. Readers cope if not."""
        if os.path.exists(pending.path_for(self.path)):
            with suppress(InputError, OSError):
                check_output(self.path)
                self.save_rows([], patience=_LEAST_LOCK_SECONDS)

    def save(self, entries: Iterable[Entry]) -> None:
        self.save_rows((key.text, device, config) for key, device, config in entries)

    def save_rows(
        self,
        rows: Iterable[Row],
        patience: float = files.LOCK_TIMEOUT_SECONDS,
        removed: Iterable[tuple[str, str]] = (),
    ) -> None:
        """Rewrites the file now, with these and every winner that is held.

        `removed` has the key and the device of each entry to take out.
        """
        rows = [*self._held, *map(_checked, rows)]
        time_left = max(self._deadline - time.monotonic(), _LEAST_LOCK_SECONDS)
        with files.locked(self.path, min(patience, time_left)):
            self.refresh()
            self._on_disk = None  # If the save fails, the rows no longer match the disk.
            for key, device in removed:
                if rest := without_device(self._values.pop(key, None), device):
                    self._values[key] = rest
                self._keys = []
            if not self._keys:
                self._keys = sorted(self._values)
                self._rows = [_row(key, self._values[key]) for key in self._keys]
            for row in rows:
                self._put(*row)
            data = _document(self._rows)
            files.replace_file(self.path, data, holding_lock=True)
            self._on_disk, self._held, self._saved_at = data, [], time.monotonic()
            pending.clear(self.path)

    def add(self, key: str, device: str, config: str) -> None:
        """Saves a winner. In a large file, those of one second may share a rewrite."""
        self._held.append(_checked((key, device, config)))
        is_paid_for = len(self._held) * REWRITE_PER_WINNER >= len(self._on_disk or b"")
        if is_paid_for or time.monotonic() - self._saved_at >= _LONGEST_HOLD_SECONDS:
            self.save_rows([])

    def close(self) -> None:
        """Saves what `add` has held back."""
        try:
            if self._held:
                self.save_rows([])
        except (KeyboardInterrupt, SystemExit):  # A second one gives up.
            self.save_rows([])
            raise

    def _put(self, key: str, device: str, config: str) -> None:
        position = bisect_left(self._keys, key)
        if key not in self._values:
            self._keys.insert(position, key)
            self._rows.insert(position, b"")
        self._values[key] = with_config(self._values.get(key), device, config)
        self._rows[position] = _row(key, self._values[key])


class Writer(Output):
    """An output that will surely be written, so one that cannot be is refused at once."""

    def __init__(self, path: StrPath) -> None:
        check_output(path)
        super().__init__(path)


def _can_hold(key: str, device: str, config: str) -> bool:
    mine, is_known = {device: config}, parse_key(key) or sweep_entry.parse_key(key)
    return bool(is_known) and configs_in(compose([], mine)) == mine


def _checked(row: Row) -> Row:
    if not _can_hold(*row):
        raise ValueError(f"{row} could not be read back from an op-config file")
    return row


def _take_in(changes: list[pending.Change], values: dict[str, str | None]) -> int:
    """Whoever has since changed an entry, or deleted or emptied the file, has the last word."""
    wanted = {
        (key, device): config
        for key, device, config, replaces in changes
        if values
        and configs_in(values.get(key)).get(device, "") == replaces
        and _can_hold(key, device, config)
    }
    for (key, device), config in wanted.items():
        values[key] = with_config(values.get(key), device, config)
    return len(wanted)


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
