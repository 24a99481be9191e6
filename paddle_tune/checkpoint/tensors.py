"""The tensors in a folder's safetensors files, whose bytes are read only where they are used."""

import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from paddle_tune.errors import InputError, excerpt
from paddle_tune.store import files

Array = NDArray[Any]

FLOATS = ("F16", "BF16", "F32")
BYTES = ("I8", "U8")

_DTYPES: dict[str, Any] = {
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I8": np.int8,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
}
_LARGEST_JSON = 256 * files.MEBIBYTE
_NUMBERED_SHARD = re.compile(r"(.*-)(\d{1,5})(-of-0*(\d{1,5})\.safetensors)")


class Header(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    path: str
    offset: int


class TensorFiles:
    """Holds no file open. With an index, only the shards of the tensors asked for are touched."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._headers: dict[str, dict[str, Header]] = {}
        self._homes: dict[str, str] | None = None

    def exist(self) -> bool:
        return any(self.folder.glob("*.safetensors"))

    @property
    def homes(self) -> dict[str, str]:
        """Each tensor's file."""
        if self._homes is None:
            indexes = sorted(self.folder.glob("*.safetensors.index.json"))
            usual = self.folder / "model.safetensors.index.json"
            if indexes:
                self._homes = _read_index(usual if usual in indexes else indexes[0])
            else:
                self._homes = self._scan()
        return self._homes

    def __contains__(self, name: str) -> bool:
        return name in self.homes

    def header(self, name: str) -> Header:
        if name not in self:
            raise InputError(f"{self.folder} has no tensor {name}")
        headers = self._headers_of(self.homes[name])
        if name not in headers:
            path = self.folder / self.homes[name]
            raise InputError(f"{path} lacks {name}, which the index puts there; download it again")
        return headers[name]

    def array(self, name: str) -> Array:
        """A read-only view of the file, whose pages leave this process when it is dropped.

        The library's own NumPy reader knows no 8-bit floats, and cannot reshape before it slices.
        """
        dtype, shape, path, offset = self.header(name)
        mapped = np.memmap(path, _DTYPES[dtype], "r", offset, (math.prod(shape),))
        return np.asarray(mapped).reshape(shape)

    def _scan(self) -> dict[str, str]:
        """Without an index every shard must be whole, as any may hold a layer's bias."""
        paths = sorted(self.folder.glob("*.safetensors"))
        if not paths:
            raise InputError(
                f"{self.folder} has no safetensors file; pickled weights (.bin, .pt, .pdparams) "
                "are never read, so convert them first"
            )
        homes: dict[str, str] = {}
        for path in paths:
            for name in self._headers_of(path.name):
                if homes.setdefault(name, path.name) != path.name:
                    raise InputError(
                        f"{excerpt(name, 200)} is in both {homes[name]} and {path}; "
                        "keep one checkpoint in the folder"
                    )
        if shard := next(filter(None, (_NUMBERED_SHARD.fullmatch(it.name) for it in paths)), None):
            stem, digits, ending, count = shard.groups()
            first = min(int(digits), 1)
            for number in range(first, first + int(count)):
                self._headers_of(f"{stem}{number:0{len(digits)}}{ending}")
        return homes

    def _headers_of(self, shard: str) -> dict[str, Header]:
        if shard not in self._headers:
            self._headers[shard] = _read_headers(self.folder / shard)
        return self._headers[shard]


def read_object(path: Path) -> dict[str, Any]:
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
        raise InputError(f"the shard {path} is missing; download it")
    try:
        with safe_open(path, framework="np") as file:
            tensors = [(name, file.get_slice(name)) for name in file.offset_keys()]
            described = [(name, it.get_dtype(), tuple(it.get_shape())) for name, it in tensors]
    except (SafetensorError, OSError) as error:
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


def _bits(dtype: str) -> int:
    width = re.search(r"\d+", dtype)
    return int(width[0]) if width else 8  # BOOL
