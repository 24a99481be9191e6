"""Checks of Python types. The core checks shapes, dtypes, devices and values."""

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from paddle_tune.errors import excerpt
from paddle_tune.ops._paddle import Tensor, is_capturing, paddle

_TENSOR_TYPES = (paddle.Tensor, paddle.pir.Value)
_DTYPE_NAMES = {
    spelling: name
    for name in ("float16", "bfloat16", "float32")
    for spelling in (name, getattr(paddle, name))
}


def _wrong_type(name: str, value: object, needed: str) -> TypeError:
    came = excerpt(value) if isinstance(value, str | float | None) else type(value).__name__
    return TypeError(f"{name} must be {needed}, not {came}")


def tensor(name: str, value: Tensor) -> Tensor:
    if not isinstance(value, _TENSOR_TYPES):
        raise _wrong_type(name, value, "a Paddle tensor")
    return value


def optional_tensor(name: str, value: Tensor | None) -> Tensor | None:
    return None if value is None else tensor(name, value)


def data_and_scales(name: str, pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    if not isinstance(pair, tuple | list):
        raise _wrong_type(name, pair, "a pair (data, scales)")
    if len(pair) != 2:
        raise ValueError(f"{name} must be a pair (data, scales), not {len(pair)} items")
    return tensor(f"{name}'s data", pair[0]), tensor(f"{name}'s scales", pair[1])


def integer(name: str, value: int) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise _wrong_type(name, value, "an integer") from None
    if not -(2**31) <= value < 2**31:
        raise ValueError(f"{name} must fit in 32 bits, and {excerpt(value)} does not")
    return value


def integers(name: str, values: Iterable[int]) -> list[int]:
    if not isinstance(values, Iterable):
        raise _wrong_type(name, values, "a list of integers")
    return [integer(f"each of {name}", value) for value in values]


def flag(name: str, value: bool) -> bool:
    if value not in (False, True):
        raise _wrong_type(name, value, "True or False")
    return bool(value)


def host_float(name: str, value: float | Tensor) -> float:
    """A number, or the one value of a tensor where the host can wait for it."""
    if type(value) is float:
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.name in ("uint16", "int8"):
        raise TypeError(
            f"{name} is NumPy's {value.dtype}, in which .numpy() gives the bits of bfloat16 and "
            "float8; pass the tensor itself, or a float"
        )
    if isinstance(value, numbers.Real):
        return float(value)
    if not isinstance(value, (*_TENSOR_TYPES, np.ndarray)):
        raise _wrong_type(name, value, "a number")
    if not isinstance(value, np.ndarray) and (not paddle.in_dynamic_mode() or is_capturing(value)):
        raise TypeError(f"{name} must be a float under to_static or graph capture, not a tensor")
    if math.prod(value.shape) != 1:
        raise ValueError(f"{name} must hold one value, but has shape {list(value.shape)}")
    return float(value.item())


def dtype_name(name: str, dtype: Any, choices: tuple[str, ...]) -> str:
    """The name of a dtype that was given by name, or as Paddle's or NumPy's object."""
    try:
        found = _DTYPE_NAMES.get(dtype) or (dtype if type(dtype) is str else np.dtype(dtype).name)
    except (TypeError, ValueError):
        found = ""
    if found not in choices:
        raise ValueError(f"{name} must be {' or '.join(choices)}, not {excerpt(dtype)}")
    return found


def config_text(config: str | None) -> str:
    """The custom ops take an empty text for no forced config."""
    if config is None:
        return ""
    if not isinstance(config, str):
        raise _wrong_type("config", config, "a config's text or None")
    return config
