"""Tells whether a module's forward is a gated MLP and nothing else, by running it on symbols.

It runs without globals or builtins, and whatever the symbols lack raises.
"""

import re
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

_FORMS = (  # A call is written with angle brackets.
    re.compile(r"(\w+)<(\w+)<(\w+)<x>>>"),
    re.compile(r"(\w+)<(\w+)<(\w+)<x>>\*(\w+)<x>>"),
    re.compile(r"(\w+)<(\w+)<(\w+)<x>\.gate>\*\3<x>\.up>"),
)


class GatedForward(NamedTuple):
    """The names of the children that it calls."""

    down: str
    activation: str
    inputs: tuple[str, ...]  # Gate and up, or one layer for both, gate first.
    activates_both: bool  # Whether the activation takes both halves, and multiplies them itself.
    absent: tuple[str, ...]  # The attributes that it read, and which were None.


def gated_forward(
    module: Any, forward: Any, helpers: Mapping[str, Callable[..., Any]]
) -> GatedForward | None:
    """`helpers` stand for the global functions that it may call."""
    children, calls, absent = dict(module.named_children()), [], []

    def call(name: str, x: _Value, *others: Any) -> Any:
        if not all(isinstance(it, FunctionType) for it in others):  # Other children are harmless.
            raise TypeError
        calls.append(name)
        out = _Value(f"{name}<{x.text}>")
        return (out, None) if getattr(children[name], "return_bias", False) else out

    class Module:
        __slots__ = ()

        def __getattribute__(self, name: str) -> Any:
            if getattr(module, name) is None:
                absent.append(name)
                return None
            if name not in children:
                raise AttributeError(name)
            return lambda *given: call(name, *given)

    try:
        alone = FunctionType(forward.__code__, {**helpers, "__builtins__": {}})
        text = alone(Module(), _Value("x")).text
    except Exception:
        return None
    for form in _FORMS:
        if (match := form.fullmatch(text)) and sorted(calls) == sorted(match.groups()):
            down, activation, *inputs = match.groups()
            return GatedForward(down, activation, (*inputs,), form is _FORMS[0], (*absent,))
    return None


class _Value:
    __slots__ = ("text",)
    __bool__ = __imul__ = None

    def __init__(self, text: str) -> None:
        self.text = text

    def __mul__(self, other: "_Value") -> "_Value":
        activated_first = sorted((self.text, other.text), key=lambda it: -it.count("<"))
        return _Value("*".join(activated_first))

    def chunk(self, chunks: int, dim: int) -> tuple["_Value", "_Value"]:
        if (chunks, dim) != (2, -1):
            raise TypeError
        return _Value(f"{self.text}.gate"), _Value(f"{self.text}.up")
