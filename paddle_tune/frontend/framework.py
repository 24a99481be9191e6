"""The little that the ops need to know of a framework."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

DTYPES = ("float16", "bfloat16", "float32", "float8_e4m3fn", "int8", "uint8", "int32", "int64")


@dataclass(frozen=True)
class Framework:
    name: str
    tensor_types: tuple[Any, ...]
    dtype_names: Mapping[Any, str]  # Of each of DTYPES.
    # Takes an op's name and checked arguments, as `_core.Op.arguments` lists them; gives outputs.
    run: Callable[[str, Sequence[Any]], list[Any]]
    # Whether the host may wait for a tensor: not while a program is traced or a graph is captured.
    can_wait: Callable[[Any], bool]
