"""Reading people's JSON files within limits, appending lines, and replacing files whole."""

import fcntl
import io
import json
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from paddle_tune.errors import InputError, excerpt

StrPath = str | os.PathLike[str]

MEBIBYTE = 2**20
LONGEST_LINE = MEBIBYTE
DEEPEST_NESTING = 32
LOCK_TIMEOUT_SECONDS = 60


def read_bytes(path: StrPath, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            # A pipe has no size, so the read is capped as well.
            facts = os.fstat(file.fileno())
            if facts.st_size <= limit:
                data = file.read(-1 if stat.S_ISREG(facts.st_mode) else limit + 1)
                if len(data) <= limit:
                    return data
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    raise InputError(f"{path} is larger than the limit of {limit // MEBIBYTE} MiB for such a file")


def decode(data: bytes, path: StrPath) -> str:
    """Text from UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(f"{path}, line {line}: not {encoding} text; save it as UTF-8") from None


def read_lines(path: StrPath, *, missing_ok: bool = False) -> Iterator[str]:
    """Streams a file that is appended to. Bad bytes spoil only their line; a huge line is cut."""
    try:
        with open(path, "rb") as file:
            encoding = _encoding_of_lines(file.peek(4)[:4])
            with io.TextIOWrapper(file, encoding, errors="replace") as text:
                line = text.readline(LONGEST_LINE).removeprefix("\ufeff")
                while line:
                    yield line
                    line = text.readline(LONGEST_LINE)
    except OSError as error:
        if not missing_ok or not isinstance(error, (FileNotFoundError, NotADirectoryError)):
            raise InputError(f"cannot read {path}: {error.strerror}") from None


def append_lines(path: StrPath, text: str, *, sync: bool = False) -> None:
    """One write, in the file's own encoding, on a new line even if the last writer was cut off."""
    try:
        with open(path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            data = text.encode()
            if size := os.fstat(file.fileno()).st_size:
                encoding = _encoding_of_lines(os.pread(file.fileno(), 4, 0))
                data, line_end = text.encode(encoding), "\n".encode(encoding)
                padding = bytes(-size % len(line_end))  # Completes a torn UTF-16 character.
                if padding or os.pread(file.fileno(), 4, size - len(line_end)) != line_end:
                    data = padding + line_end + data
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _encoding_of_lines(start: bytes) -> str:
    """From the first four bytes. It names the byte order, so that no append adds a mark."""
    for encoding in "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be":
        if start.startswith(tuple(first.encode(encoding) for first in "\ufeff{ \t\r\n")):
            return encoding
    return "utf-8"


def line_of_key(text: str, key: str) -> int:
    """The line of the last mention of a JSON key, for a message."""
    position = max(text.rfind(json.dumps(key, ensure_ascii=escaped)) for escaped in (True, False))
    return text.count("\n", 0, max(position, 0)) + 1


def parse_json(text: str, path: StrPath) -> Any:
    """Strict JSON. A key with two different values is refused, since one would be lost."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            for key, value in pairs:
                if value != fields[key]:
                    raise InputError(
                        f"{path}, line {line_of_key(text, key)}: the key {excerpt(key)} appears "
                        "twice with different values; keep one"
                    )
        return fields

    try:
        document = json.loads(text, object_pairs_hook=build_object)
        if not _nests_deeper(document, DEEPEST_NESTING):
            return document
    except InputError:
        raise
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        cause = error.msg.removesuffix(" at") if text.strip() else "the file is empty"
        raise InputError(f"{place}: not valid JSON ({cause})") from None
    except ValueError:
        raise InputError(f"{path} holds a number with thousands of digits") from None
    except RecursionError:
        pass
    raise InputError(f"{path} is nested deeper than the limit of {DEEPEST_NESTING} levels")


def _nests_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, (dict, list)):
        return False
    children = value.values() if isinstance(value, dict) else value
    if levels and {dict, list}.isdisjoint(map(type, children)):  # The quick way for a flat file.
        return False
    return levels == 0 or any(_nests_deeper(child, levels - 1) for child in children)


def check_writable(path: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    """Refuses, before any work is done, an output that cannot be written or is an input."""
    target = Path(os.path.realpath(path))
    if any(target == Path(os.path.realpath(source)) for source in inputs):
        raise InputError(f"the output {path} is also an input; name another file")
    if target.is_dir() or os.fspath(path).endswith(os.sep):
        raise InputError(f"the output {excerpt(os.fspath(path), 200)} is a folder; name a file")
    if is_stream(path):
        return
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {target.parent}; create it")
    if not os.access(target.parent, os.W_OK) or (
        target.exists() and not os.access(target, os.W_OK)
    ):
        raise InputError(f"cannot write {path}: it or its folder is read-only; name another file")


def is_stream(path: StrPath) -> bool:
    if os.path.abspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/")):
        return True  # Even when the shell has pointed it at a file.
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextmanager
def locked(path: StrPath) -> Iterator[None]:
    """Shuts out other writers of `path`, through PATH.lock. Readers need no lock."""
    import filelock  # Slow to import, and a server only reads.

    lock_path = os.path.realpath(path) + ".lock"
    try:
        with filelock.FileLock(lock_path, timeout=LOCK_TIMEOUT_SECONDS):
            yield
    except filelock.Timeout:
        raise TimeoutError(
            f"another process has held {lock_path} for {LOCK_TIMEOUT_SECONDS} s"
        ) from None


def replace_file(path: StrPath, data: bytes, *, holding_lock: bool = False) -> None:
    """Afterwards `path` holds its old bytes or all of `data`, whatever happens on the way."""
    if is_stream(path):  # Such as /dev/stdout, which must not be renamed over.
        with open(path, "ab") as stream:
            stream.write(data)
        return
    target = os.path.realpath(path)  # A link stays a link.
    # Under the lock one name serves all, so a killed writer's leftover goes at the next save.
    temporary = f"{target}.tmp" if holding_lock else f"{target}.{os.getpid()}.tmp"
    try:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(target).st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)
