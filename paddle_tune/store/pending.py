"""Winners that a killed tune of release 0.1.0 left beside a large file. Now it is only read."""

import json
import os
from contextlib import suppress
from typing import NamedTuple

from paddle_tune.store import files
from paddle_tune.store.files import StrPath

FORMAT = "paddle_tune.pending/1"


class Change(NamedTuple):
    key: str
    device: str
    config: str
    replaces: str  # What the file held when this won; empty for no entry.


def path_for(config_path: StrPath) -> str:
    return f"{os.path.realpath(config_path)}.pending.jsonl"


def read(config_path: StrPath) -> list[Change]:
    """Oldest first, without torn or damaged lines."""
    changes = []
    for line in files.read_lines(path_for(config_path), missing_ok=True):
        with suppress(ValueError, RecursionError):
            fields = json.loads(line)
            if not isinstance(fields, dict) or fields.get("format") != FORMAT:
                continue
            if all(isinstance(fields.get(name), str) for name in Change._fields):
                changes.append(Change._make(fields[name] for name in Change._fields))
    return changes


def clear(config_path: StrPath) -> None:
    """The caller holds `files.locked(config_path)`."""
    with suppress(FileNotFoundError):
        os.unlink(path_for(config_path))
