"""A note on disk that names the running config, so that the next run can skip one that crashed."""

import faulthandler
import fcntl
import glob
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from paddle_tune.store import files, log

_STDERR = 2


class CrashNote:
    """A log of at most one line, locked for as long as its process lives."""

    def __init__(self, output: str, timeout: float | None) -> None:
        self._timeout = timeout
        self._path = f"{os.path.realpath(output)}.running-{uuid.uuid4().hex}"
        with files.locked(output):  # Or another sweep could find the note before it is locked.
            self._descriptor = os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o666)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    @contextmanager
    def blaming(self, trial: log.Trial) -> Iterator[None]:
        message = "the process ended in this config: it crashed, timed out or was killed"
        os.pwrite(self._descriptor, log.encode([replace(trial, message=message)]), 0)
        if self._timeout:  # This watchdog needs no interpreter lock, which a hung call may hold.
            faulthandler.dump_traceback_later(self._timeout, exit=True, file=_STDERR)
        try:
            yield
        finally:
            if self._timeout:
                faulthandler.cancel_dump_traceback_later()
            os.ftruncate(self._descriptor, 0)

    def close(self) -> None:
        os.unlink(self._path)
        os.close(self._descriptor)


def log_crashes(output: str) -> None:
    """Moves the notes of processes that have died into the log."""
    for path in glob.glob(glob.escape(os.path.realpath(output)) + ".running-" + "[0-9a-f]" * 32):
        with files.locked(output):
            try:
                with open(path, "r+b") as note:
                    fcntl.flock(note, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    log.append(log.path_for(output), log.Reader(path).with_trials())
                    os.unlink(path)
            except (BlockingIOError, FileNotFoundError):  # Its sweep is alive, or has just ended.
                pass
