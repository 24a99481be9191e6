"""Tells what a module's forward does to its input, by running it on a symbol.

It runs without globals or builtins, and whatever the symbols lack raises.
"""

from collections.abc import Mapping
from types import FunctionType, NoneType
from typing import Any, NamedTuple, TypeAlias

Settings: TypeAlias = tuple[tuple[str, Any], ...]  # The attributes that it read, and their values.
PLAIN_VALUES = NoneType, bool, int, float, str


class Symbol:
    """A call is written with angle brackets."""

    __slots__ = ("text",)
    __bool__ = __imul__ = None

    def __init__(self, text: str) -> None:
        self.text = text

    def given_to(self, name: str) -> "Symbol":
        return Symbol(f"{name}<{self.text}>")

    def __mul__(self, other: "Symbol") -> "Symbol":
        activated_first = sorted((self.text, other.text), key=lambda it: -it.count("<"))
        return Symbol("*".join(activated_first))

    def chunk(self, chunks: int, dim: int = 0, *, axis: int = 0) -> tuple["Symbol", "Symbol"]:
        if (chunks, dim or axis) != (2, -1):
            raise TypeError
        return Symbol(f"{self.text}.gate"), Symbol(f"{self.text}.up")


class Trace(NamedTuple):
    text: str  # Empty if the forward does anything that the symbols cannot follow.
    settings: Settings


def trace(
    module: Any,
    forward: Any,
    helpers: Mapping[str, Any],
    members: Mapping[str, Any],
    readable: tuple[type, ...] = PLAIN_VALUES,
    unused: int = 0,
) -> Trace:
    """`helpers` stand for its globals, and `members` for attributes of the module.

    It may read any other attribute of a `readable` type. After x, it gets `unused` times None.
    """
    settings = {}

    class Module:
        __slots__ = ()

        def __getattribute__(self, name: str) -> Any:
            if name in members:
                return members[name]
            if type(value := getattr(module, name)) not in readable:
                raise AttributeError(name)
            settings[name] = False if name == "training" else value  # It may get eval() later.
            return settings[name]

    try:
        alone = FunctionType(forward.__code__, {**helpers, "__builtins__": {}})
        return Trace(alone(Module(), Symbol("x"), *[None] * unused).text, (*settings.items(),))
    except Exception:
        return Trace("", ())


def still_has(module: Any, settings: Settings) -> bool:
    for name, value in settings:
        now = getattr(module, name)
        if type(now) is not type(value) or now != value:
            return False
    return True
