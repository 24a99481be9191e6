"""Reading people's JSON files within limits, appending lines, and replacing files whole."""

import errno
import fcntl
import io
import json
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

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
    """The text that `json.loads` would see."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid text; save it as UTF-8") from None


def read_lines(path: StrPath, *, missing_ok: bool = False) -> Iterator[str]:
    """Streams a file that is appended to. Bad bytes spoil only their line; a huge line is cut."""
    try:
        with (
            open(path, "rb") as file,
            io.TextIOWrapper(file, _encoding(file.peek(4)), errors="replace") as text,
        ):
            yield from iter(lambda: text.readline(LONGEST_LINE), "")
    except OSError as error:
        if not missing_ok or not isinstance(error, (FileNotFoundError, NotADirectoryError)):
            raise InputError(f"cannot read {path}: {error.strerror}") from None


def append_lines(path: StrPath, text: str, *, lock: bool = True) -> None:
    """One write of UTF-8, on a new line even if the last writer was cut off."""
    if is_stream(path):
        return replace_file(path, text.encode())
    try:
        with open(path, "a+b") as file:
            if lock:
                fcntl.flock(file, fcntl.LOCK_EX)
            if not _encoding(os.pread(file.fileno(), 4, 0)).startswith("utf-8"):
                return replace_file(path, ("".join(read_lines(path)) + "\n" + text).encode())
            size = os.fstat(file.fileno()).st_size
            is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(f"\n{text}".encode() if is_torn else text.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _encoding(start: bytes) -> str:
    return json.detect_encoding(start if any(start[:4]) else b"")  # A power cut leaves zeros.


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


def check_regular(path: StrPath) -> None:
    """Refuses a pipe or a device as an output that is also read."""
    if is_stream(path):
        raise InputError(f"the output {path} is not a regular file; name one")


def check_replaceable(path: StrPath, inputs: Iterable[StrPath], own_mark: str = "") -> None:
    """As `check_writable`. Also spares JSON, such as an op-config file, that lacks `own_mark`."""
    check_writable(path, inputs)
    if not is_stream(path):
        first = next((line for line in read_lines(path, missing_ok=True) if line.strip()), "")
        if first.lstrip().startswith("{") and not (own_mark and own_mark in first):
            raise InputError(
                f"will not replace {path}, which holds an op-config file or other JSON; "
                "name another output, or delete it first"
            )


def is_stream(path: StrPath) -> bool:
    if os.path.abspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/")):
        return True  # Even when the shell has pointed it at a file.
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextmanager
def locked(path: StrPath, seconds: float = LOCK_TIMEOUT_SECONDS) -> Iterator[None]:
    """Shuts out other writers of `path`, through PATH.lock. Readers need no lock."""
    import filelock  # Slow to import, and a server only reads.

    lock_path = os.path.realpath(path) + ".lock"
    try:  # The lock holds no data, and every user who may write the file must be able to take it.
        with filelock.FileLock(lock_path, timeout=seconds, mode=0o666):
            yield
    except filelock.Timeout:
        raise TimeoutError(f"another process has held {lock_path} for {seconds:.0f} s") from None


def create_like(path: StrPath, model: StrPath) -> None:
    """Makes an empty file, unless there is one, that is open to the same users as `model`."""
    with suppress(FileExistsError), open(path, "xb") as file:
        _copy_access(model, file)


def replace_file(path: StrPath, data: bytes, *, holding_lock: bool = False) -> None:
    """Afterwards `path` holds its old bytes or all of `data`, whatever happens on the way.

    A file that cannot be renamed over is written in place, where a kill can tear it.
    """
    if is_stream(path):  # Such as /dev/stdout, which must not be renamed over.
        return _write_stream(path, data)
    target = os.path.realpath(path)  # A link stays a link.
    # Under the lock one name serves all, so a killed writer's leftover goes at the next save.
    temporary = f"{target}.tmp" if holding_lock else f"{target}.{os.getpid()}.tmp"
    try:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
        with open(temporary, "xb") as file:
            _copy_access(target, file)
            _write_durably(file, data)
        try:
            os.replace(temporary, target)
        except OSError as error:
            # A bind mount, or another user's file in a sticky folder.
            if error.errno not in (errno.EBUSY, errno.EPERM):
                raise
            _overwrite(target, data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def _copy_access(model: StrPath, file: BinaryIO) -> None:
    with suppress(FileNotFoundError):
        facts = os.stat(model)
        for owner, group in (-1, facts.st_gid), (facts.st_uid, -1):
            with suppress(OSError):  # Only members may set a group, and only root an owner.
                os.fchown(file.fileno(), owner, group)
        os.fchmod(file.fileno(), stat.S_IMODE(facts.st_mode))


def _write_durably(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())


def _overwrite(path: str, data: bytes) -> None:
    """Pads with spaces, so that the text is sound between the steps and on a full disk."""
    with open(path, "ab") as file:
        file.write(b" " * (len(data) - file.tell()))
    with open(path, "r+b") as file:
        _write_durably(file, data.ljust(os.path.getsize(path)))
        file.truncate(len(data))


def _write_stream(path: StrPath, data: bytes) -> None:
    try:  # A plain open would wait for ever for a FIFO's reader.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ENXIO:
            raise InputError(f"nothing reads {path}; start its reader, or name a file") from None
        raise
    os.set_blocking(descriptor, True)
    with open(descriptor, "wb") as stream:
        stream.write(data)
