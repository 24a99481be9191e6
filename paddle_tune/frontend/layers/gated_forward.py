"""Tells whether a module's forward is a gated MLP and nothing else."""

import re
from collections.abc import Callable, Collection, Mapping
from types import FunctionType, NoneType
from typing import Any, NamedTuple

from paddle_tune.frontend.layers.symbols import Settings, Symbol, trace

_FORMS = (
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
    settings: Settings


def gated_forward(
    module: Any,
    forward: Any,
    helpers: Mapping[str, Callable[..., Any]],
    readable: tuple[type, ...] = (NoneType,),
    unused: int = 0,
    functions: Collection[str] = (),
) -> GatedForward | None:
    """The arguments are `trace`'s. `functions` names globals that may take a child's place."""
    children, calls = dict(module.named_children()), []

    def call(name: str, x: Symbol, *others: Any) -> Any:
        if not all(isinstance(it, FunctionType) for it in others):  # Other children are harmless.
            raise TypeError
        calls.append(name)
        out = x.given_to(name)
        return (out, None) if getattr(children.get(name), "return_bias", False) else out

    def caller(name: str) -> Callable[..., Any]:
        return lambda *given: call(name, *given)

    helpers = {**helpers, **{it: caller(it) for it in functions}}
    members = {it: caller(it) for it in children}
    text, settings = trace(module, forward, helpers, members, readable, unused)
    for form in _FORMS:
        if (match := form.fullmatch(text)) and sorted(calls) == sorted(match.groups()):
            down, activation, *inputs = match.groups()
            return GatedForward(down, activation, (*inputs,), form is _FORMS[0], settings)
    return None
