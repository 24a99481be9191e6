"""Lets a model's own module try a shortcut before its forward.

The module gets a subclass of its class, which either framework's tracer follows like any other.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

from paddle_tune.frontend.layers.symbols import Settings, still_has


class Shortcut(NamedTuple):
    """Both functions take the module and the plan, and `run` also the call's args and kwargs."""

    plan: Hashable
    is_open: Callable[[Any, Any], bool]  # Whether the module is still as it was planned for.
    run: Callable[[Any, Any, Any, Any], Any]  # None leaves the call to the module.


class Child(NamedTuple):
    """One that a shortcut takes for granted, as it was when that was planned."""

    name: str
    forward: Any
    settings: Settings = ()


def add_shortcut(module: Any, shortcut: Shortcut) -> None:
    base: Any = type(module)
    module.__class__ = _subclass(base, shortcut)


def are_unchanged(
    module: Any, children: tuple[Child, ...], has_hooks: Callable[[Any], bool]
) -> bool:
    for name, forward, settings in children:
        child = getattr(module, name)
        if not runs(child, "forward", forward) or has_hooks(child):
            return False
        if not still_has(child, settings):
            return False
    return True


def runs(owner: Any, name: str, function: Any) -> bool:
    """Whether this method is that function, whatever was set on the object or its class."""
    method: Any = getattr(owner, name, None)
    return getattr(method, "__func__", None) is function and method.__self__ is owner


@cache
def _subclass(base: Any, shortcut: Shortcut) -> type:
    recognised, (plan, is_open, run) = base.forward, shortcut

    def has_shortcut(self: Any) -> bool:
        return base.forward is recognised and is_open(self, plan)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._has_shortcut:
            out = run(self, plan, args, kwargs)
            has_run = out is not None  # Within an `if`, Paddle takes it for a branch on a tensor.
            if has_run:
                return out
        return base.forward(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new, (base, shortcut), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": base.__module__}
    # Paddle's tracer could not follow the checks, but takes a property's value and guards on it.
    members["_has_shortcut"] = property(has_shortcut)
    return type(base.__name__, (base,), members)  # Libraries know modules by their class's name.


def _new(base: type, shortcut: Shortcut) -> Any:
    """Pickles hold its name."""
    return object.__new__(_subclass(base, shortcut))
