"""Gives a model's own MLP module a forward that is one op, for as long as nobody could tell.

The module gets a subclass of its class, which torch.compile traces like any other.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as modules

from paddle_tune.frontend.activations import Activation
from paddle_tune.frontend.layers.gated_forward import GatedForward

# From the module, its forward's names, the activation and x. None leaves the call to the module.
Run = Callable[[Any, GatedForward, Activation, torch.Tensor], torch.Tensor | None]


class _Plan(NamedTuple):
    names: GatedForward
    activation: Activation
    run: Run
    kinds: tuple[tuple[str, type], ...]  # Of the children that are no longer called.


def fuse(module: torch.nn.Module, names: GatedForward, activation: Activation, run: Run) -> None:
    children = *names.inputs, names.activation, names.down
    kinds = tuple((it, type(getattr(module, it))) for it in children)
    base: Any = type(module)
    module.__class__ = _fused_class(base, _Plan(names, activation, run, kinds))


def is_plain(module: Any, kind: Any) -> bool:
    """Whether a call of it is only that class's forward."""
    if type(module) is not kind or module._forward_pre_hooks or module._forward_hooks:
        return False
    return "forward" not in module.__dict__


def _is_unchanged(module: torch.nn.Module, plan: _Plan) -> bool:
    """Hooks and wrappers, such as LoRA's, may come at any time."""
    if modules._global_forward_pre_hooks or modules._global_forward_hooks:
        return False
    for name in plan.names.absent:
        if getattr(module, name) is not None:
            return False
    return all(is_plain(getattr(module, name), kind) for name, kind in plan.kinds)


@cache
def _fused_class(base: Any, plan: _Plan) -> type:
    recognised = base.forward

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_usual = len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor)
        if is_usual and base.forward is recognised and _is_unchanged(self, plan):
            out = plan.run(self, plan.names, plan.activation, args[0])
            if out is not None:
                return out
        return base.forward(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new, (base, plan), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": base.__module__}
    return type(base.__name__, (base,), members)  # Libraries know modules by their class's name.


def _new(base: type, plan: _Plan) -> Any:
    """Pickles hold its name."""
    return object.__new__(_fused_class(base, plan))
