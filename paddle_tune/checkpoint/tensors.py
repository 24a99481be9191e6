"""A checkpoint's tensors by name, wherever they are held."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from paddle_tune.errors import InputError
from paddle_tune.weights.storage import Array as Array

FLOATS = ("F16", "BF16", "F32")
BYTES = ("I8", "U8")

# By the names that safetensors gives them.
DTYPES: dict[str, Any] = {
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
_DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


class Header(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    path: str = ""
    offset: int = 0


class Tensors(ABC):
    @property
    @abstractmethod
    def names(self) -> Collection[str]: ...

    @abstractmethod
    def header(self, name: str) -> Header: ...

    @abstractmethod
    def array(self, name: str) -> Array: ...

    def check_whole(self, name: str, may_be_zeros: bool) -> None:  # noqa: B027
        """Raises if the tensor's bytes may never have been written."""

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def starting_with(self, prefix: str) -> list[str]:
        names = self._sorted_names
        return names[bisect_left(names, prefix) : bisect_left(names, prefix + "\U0010ffff")]

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self.names)


class TensorsInMemory(Tensors):
    def __init__(self, arrays: Mapping[str, Array], source: str) -> None:
        self._arrays, self._source = dict(arrays), source
        for name, array in self._arrays.items():
            if not isinstance(array, np.ndarray | np.generic):
                raise TypeError(f"{name} must be a NumPy array, not {type(array).__name__}")

    @property
    def names(self) -> Collection[str]:
        return self._arrays

    def header(self, name: str) -> Header:
        array = self.array(name)
        return Header(_DTYPE_NAMES.get(array.dtype, array.dtype.name), array.shape)

    def array(self, name: str) -> Array:
        if name not in self:
            raise InputError(f"{self._source} has no tensor {name}")
        return np.asarray(self._arrays[name])
