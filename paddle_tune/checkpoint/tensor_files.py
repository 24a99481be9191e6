"""The tensors in a folder's safetensors files, whose bytes are read only where they are used."""

import math
import mmap
import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from safetensors import SafetensorError, safe_open

from paddle_tune.checkpoint.tensors import DTYPES, Array, Header, Tensors
from paddle_tune.errors import InputError, excerpt
from paddle_tune.store import files

Stamp = tuple[int, ...]

SINGLE_FILE, USUAL_INDEX = "model.safetensors", "model.safetensors.index.json"
_LARGEST_JSON = 256 * files.MEBIBYTE
_NUMBERED_SHARD = re.compile(r"(.*-)(\d{1,5})(-of-0*(\d{1,5})\.safetensors)")
_LFS_POINTER = b"version https://git-lfs"
_LARGEST_COPIED = 64 * 1024  # Bytes. Up to here, reading a tensor is cheaper than mapping it.
# Each mapping keeps a file descriptor, so neighbours such as a layer's experts share one.
_WINDOW = 256 * files.MEBIBYTE
_windows: WeakValueDictionary[tuple[object, ...], mmap.mmap] = WeakValueDictionary()
_SUSPECT_ZERO_BYTES = 8  # No real tensor of weights or scales ends a file with so many.


class MissingShardError(InputError):
    """It was not downloaded. Planning needs no shard, and a rank not other ranks' experts."""


class _Shard(NamedTuple):
    stamp: Stamp
    headers: dict[str, Header]
    zeros_from: int  # The offset past which the file holds only zeros.


class TensorFiles(Tensors):
    """Holds no file open. With an index, only the shards of the tensors asked for are touched."""

    def __init__(self, folder: Path, allow_zero_tail: bool = False) -> None:
        self.folder, self._allow_zero_tail = folder, allow_zero_tail
        self._shards: dict[str, _Shard] = {}
        self._unlisted: dict[str, str] = {}  # For a module, a tensor of it that the index lacks.

    def exist(self) -> bool:
        return bool(self._visible("*.safetensors"))

    def is_current(self) -> bool:
        return all(stamp(self.folder / name) == it.stamp for name, it in self._shards.items())

    @property
    def names(self) -> Collection[str]:
        return self.homes

    @cached_property
    def homes(self) -> dict[str, str]:
        """Each tensor's file."""
        indexes = self._visible("*.safetensors.index.json")
        if USUAL_INDEX not in indexes and len(indexes) > 1:
            raise InputError(f"{self.folder} has both {indexes[0]} and {indexes[1]}; keep one")
        if not indexes:
            return self._scan()
        index = USUAL_INDEX if USUAL_INDEX in indexes else indexes[0]
        homes = _read_index(self.folder / index)
        shards, present = set(homes.values()), set(self._visible("*.safetensors"))
        if SINGLE_FILE not in present or {SINGLE_FILE} < shards:
            for stray in sorted(present - shards):
                self._refuse_newer_copy(stray, index, homes)
            return homes
        if others := sorted(shards & present - {SINGLE_FILE}):
            raise InputError(
                f"{self.folder} was saved twice: it holds {SINGLE_FILE}, and {index} with shards "
                f"such as {others[0]}; delete the older of the two"
            )
        return dict.fromkeys(self._shard(SINGLE_FILE).headers, SINGLE_FILE)

    def _refuse_newer_copy(self, stray: str, index: str, homes: Collection[str]) -> None:
        """A file that the index does not list is a later save if it has the same tensors."""
        try:
            names = _read_headers(self.folder / stray)
        except InputError:
            return
        written, indexed = ((self.folder / it).stat().st_mtime_ns for it in (stray, index))
        if written >= indexed and (twice := next((it for it in names if it in homes), None)):
            raise InputError(
                f"{self.folder} was saved twice: {stray} holds {excerpt(twice, 200)}, which "
                f"{index} finds in another file; delete the older save"
            )

    def header(self, name: str) -> Header:
        if (home := self.homes.get(name)) is None:
            raise InputError(f"{self.folder} has no tensor {name}")
        if (shard := self._shards.get(home)) is None:
            shard = self._shard(home)
            self._unlisted |= {it.rpartition(".")[0]: it for it in shard.headers if it not in self}
        if name not in shard.headers:
            path = self.folder / home
            raise InputError(f"{path} lacks {name}, which the index puts there; download it again")
        return shard.headers[name]

    def array(self, name: str) -> Array:
        """Read-only. It may be a view of the file, whose pages leave with the last view near it.

        The library's own NumPy reader knows no 8-bit floats, and cannot reshape before it slices.
        """
        dtype, shape, path, offset = self.header(name)
        if (facts := stamp(path)) != self._shards[self.homes[name]].stamp:
            raise changed(path)
        if dtype not in DTYPES or 0 in shape:
            raise InputError(f"the tensor {name} is {dtype} {list(shape)}, which is not read")
        data = _bytes_at(path, facts, offset, math.prod(shape) * _bits(dtype) // 8)
        return np.frombuffer(data, DTYPES[dtype]).reshape(shape)

    def check_whole(self, name: str, may_be_zeros: bool) -> None:
        dtype, shape, path, offset = self.header(name)
        if stray := self._unlisted.get(name.rpartition(".")[0]):
            raise InputError(f"the shards hold {stray}, which the index lacks; download it again")
        size = math.prod(shape) * _bits(dtype) // 8
        zeros = min(offset + size - self._shards[self.homes[name]].zeros_from, size)
        is_suspect = not may_be_zeros if zeros == size else zeros >= _SUSPECT_ZERO_BYTES
        if is_suspect and not self._allow_zero_tail:
            raise InputError(
                f"the shard {path} holds only zeros from {name} to its end, as an interrupted "
                "download leaves it; download it again, or if its checksum is right, put "
                '"paddle_tune": {"allow_zero_tail": true} in config.json'
            )

    def _visible(self, pattern: str) -> list[str]:
        """macOS leaves a ._NAME beside each file that it copies."""
        return sorted(it.name for it in self.folder.glob(pattern) if not it.name.startswith("."))

    def _scan(self) -> dict[str, str]:
        """Without an index every shard must be whole, as any may hold a layer's bias."""
        if not (shards := self._visible("*.safetensors")):
            raise InputError(
                f"{self.folder} has no safetensors file; pickled weights (.bin, .pt, .pdparams) "
                "are never read, so convert them first"
            )
        homes: dict[str, str] = {}
        for shard in shards:
            for name in self._shard(shard).headers:
                if homes.setdefault(name, shard) != shard:
                    raise InputError(
                        f"{excerpt(name, 200)} is in both {homes[name]} and {self.folder / shard}; "
                        "keep one checkpoint in the folder"
                    )
        if numbered := next(filter(None, map(_NUMBERED_SHARD.fullmatch, shards)), None):
            stem, digits, ending, count = numbered.groups()
            first = min(int(digits), 1)
            for number in range(first, first + int(count)):
                self._shard(f"{stem}{number:0{len(digits)}}{ending}")
        return homes

    def _shard(self, name: str) -> _Shard:
        if name not in self._shards:
            path = self.folder / name
            self._shards[name] = _Shard(stamp(path), _read_headers(path), _start_of_zero_tail(path))
        return self._shards[name]


def stamp(path: Path | str) -> Stamp:
    """What changes when a file is saved again, made or removed."""
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return ()
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


def changed(path: Path | str) -> InputError:
    return InputError(f"{path} has changed since it was opened; make a new Checkpoint")


def read_object(path: Path) -> dict[str, Any]:
    _refuse_lfs_pointer(path)
    text = files.decode(files.read_bytes(path, _LARGEST_JSON), path)
    document = files.parse_json(text, path)
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold a JSON object, not {excerpt(document)}")
    return document


def _read_index(path: Path) -> dict[str, str]:
    homes = read_object(path).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(it, str) for it in homes.values()):
        raise InputError(f"{path}: weight_map must map tensors to files, not {excerpt(homes)}")
    return homes


def _read_headers(path: Path) -> dict[str, Header]:
    if not os.path.isfile(path):  # Path.is_file raises on a name that is too long.
        raise MissingShardError(f"the shard {path} is missing; download it")
    if not os.access(path, os.R_OK):
        raise InputError(f"this user may not read the shard {path}; change its permissions")
    try:
        with safe_open(path, framework="np") as file:
            tensors = [(name, file.get_slice(name)) for name in file.offset_keys()]
            described = [(name, it.get_dtype(), tuple(it.get_shape())) for name, it in tensors]
    except (SafetensorError, OSError) as error:
        _refuse_lfs_pointer(path)
        raise InputError(
            f"the shard {path} is cut off, damaged or unreadable ({error}); download it again"
        ) from None
    # The library has checked that the tensors fill the file to its end, with no gaps.
    sizes = [math.prod(shape) * _bits(dtype) // 8 for _, dtype, shape in described]
    offset = path.stat().st_size - sum(sizes)
    headers = {}
    for (name, dtype, shape), size in zip(described, sizes, strict=True):
        headers[name] = Header(dtype, shape, str(path), offset)
        offset += size
    return headers


def _bytes_at(path: str, facts: Stamp, offset: int, size: int) -> bytes | memoryview:
    start, end = offset - offset % _WINDOW, offset + size
    stop = min(end + -end % _WINDOW, facts[1])
    if (pages := _windows.get(key := (path, facts, start, stop))) is None:
        file = os.open(path, os.O_RDONLY)
        try:
            if size <= _LARGEST_COPIED and len(data := os.pread(file, size, offset)) == size:
                return data
            pages = mmap.mmap(file, stop - start, access=mmap.ACCESS_READ, offset=start)
        finally:
            os.close(file)
        _windows[key] = pages
    return memoryview(pages)[offset - start : end - start]


@cache
def _bits(dtype: str) -> int:
    width = re.search(r"\d+", dtype)
    return int(width[0]) if width else 8  # BOOL


def _refuse_lfs_pointer(path: Path) -> None:
    if path.is_file():
        with suppress(OSError), open(path, "rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise MissingShardError(f"{path} is only a Git LFS pointer; run `git lfs pull`")


def _start_of_zero_tail(path: Path) -> int:
    with open(path, "rb") as file:
        end, step = file.seek(0, os.SEEK_END), 64
        while end:
            start = file.seek(max(end - step, 0))
            if kept := len(file.read(end - start).rstrip(b"\0")):
                return start + kept
            end, step = start, min(4 * step, files.MEBIBYTE)
    return 0
