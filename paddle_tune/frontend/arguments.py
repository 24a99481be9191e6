"""Checks of Python types. The core checks shapes, dtypes, devices and values."""

import math
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from paddle_tune import _core
from paddle_tune.errors import excerpt
from paddle_tune.frontend.framework import Framework

_Tensor = TypeVar("_Tensor")
_NUMPY_TYPES = (np.ndarray, np.generic)  # torch.compile cannot trace their union.
ARGUMENTS = {name: op.arguments for name, op in _core.OPS.items()}  # Plain data, for tracers.
TENSOR_COUNTS = {  # An op's tensors come before its other arguments.
    name: sum(kind in ("tensor", "optional", "written") for _, kind, _ in arguments)
    for name, arguments in ARGUMENTS.items()
}


def wrong_type(name: str, value: object, needed: str) -> TypeError:
    came = excerpt(value) if isinstance(value, str | float | None) else type(value).__name__
    return TypeError(f"{name} must be {needed}, not {came}")


class Checks:
    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._tensor_types = framework.tensor_types

    def arguments(self, op: str, given: Sequence[Any]) -> list[Any]:
        """An op's inputs, attributes and config, as the core takes them."""
        by_kind: dict[str, Callable[[str, Any], Any]] = {
            "tensor": self.tensor,
            "written": self.tensor,
            "optional": lambda name, value: None if value is None else self.tensor(name, value),
            "bool": self.flag,
            "int": self.integer,
            "float": self.host_float,
            "text": self.text,
            "sizes": self.integers,
            "config": self.config_text,
        }
        return [
            self.dtype_name(name, value, choices) if choices else by_kind[kind](name, value)
            for (name, kind, choices), value in zip(ARGUMENTS[op], given, strict=True)
        ]

    def tensor(self, name: str, value: _Tensor) -> _Tensor:
        if not isinstance(value, self._tensor_types):
            raise wrong_type(name, value, f"a {self._framework.name} tensor")
        return value

    def data_and_scales(self, name: str, pair: tuple[_Tensor, _Tensor]) -> tuple[_Tensor, _Tensor]:
        if not isinstance(pair, tuple | list):
            raise wrong_type(name, pair, "a pair (data, scales)")
        if len(pair) != 2:
            raise ValueError(f"{name} must be a pair (data, scales), not {len(pair)} items")
        data, scales = pair
        if isinstance(data, self._tensor_types) and isinstance(scales, self._tensor_types):
            return data, scales
        return self.tensor(f"{name}'s data", data), self.tensor(f"{name}'s scales", scales)

    def tensors(
        self, name: str, given: tuple[_Tensor, ...], lengths: tuple[int, ...], needed: str
    ) -> tuple[_Tensor, ...]:
        if not isinstance(given, tuple | list):
            raise wrong_type(name, given, needed)
        if len(given) not in lengths:
            raise ValueError(f"{name} must be {needed}, not {len(given)} items")
        for index, item in enumerate(given):
            if not isinstance(item, self._tensor_types):
                self.tensor(f"{name}[{index}]", item)
        return given

    def integer(self, name: str, value: int) -> int:
        try:
            value = operator.index(value)
        except TypeError:
            raise wrong_type(name, value, "an integer") from None
        if not -(2**31) <= value < 2**31:
            raise ValueError(f"{name} must fit in 32 bits, and {excerpt(value)} does not")
        return value

    def integers(self, name: str, values: Iterable[int]) -> list[int]:
        if not isinstance(values, Iterable):
            raise wrong_type(name, values, "a list of integers")
        return [self.integer(f"each of {name}", value) for value in values]

    def flag(self, name: str, value: bool) -> bool:
        if value not in (False, True):
            raise wrong_type(name, value, "True or False")
        return bool(value)

    def host_float(self, name: str, value: Any) -> float:
        """A number, or the one value of a tensor where the host can wait for it."""
        if isinstance(value, _NUMPY_TYPES) and value.dtype.name in ("uint16", "int8"):
            raise TypeError(
                f"{name} is NumPy's {value.dtype}, in which .numpy() gives the bits of bfloat16 "
                "and float8; pass the tensor itself, or a float"
            )
        if isinstance(value, numbers.Real):
            try:
                return float(value)
            except OverflowError:
                raise ValueError(f"{name} is too large for a float") from None
        array_types: Any = (*self._tensor_types, np.ndarray)
        if not isinstance(value, array_types):
            raise wrong_type(name, value, "a number")
        if not isinstance(value, np.ndarray) and not self._framework.can_wait(value):
            raise TypeError(f"{name} must be a float under tracing or graph capture, not a tensor")
        if math.prod(value.shape) != 1:
            raise ValueError(f"{name} must hold one value, but has shape {list(value.shape)}")
        if getattr(value, "requires_grad", False):
            raise ValueError(f"{name} needs a gradient, which the op cannot give; detach it")
        return float(value.item())

    def dtype_name(self, name: str, dtype: Any, choices: tuple[str, ...]) -> str:
        """The name of a dtype that was given by name, or as the framework's or NumPy's object."""
        found = dtype
        if type(dtype) is not str:
            try:
                found = self._framework.dtype_names.get(dtype) or np.dtype(dtype).name
            except (TypeError, ValueError):
                found = ""
        if found not in choices:
            raise ValueError(f"{name} must be {' or '.join(choices)}, not {excerpt(dtype)}")
        return str(found)

    def text(self, name: str, value: str) -> str:
        if not isinstance(value, str):
            raise wrong_type(name, value, "text")
        return value

    def config_text(self, name: str, config: str | None) -> str:
        """The ops take an empty text for no forced config."""
        if config is None:
            return ""
        if not isinstance(config, str):
            raise wrong_type(name, config, "a config's text or None")
        return config
