"""Gives a torch model's own MLP module a forward that is one op, while nobody could tell."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as modules

from paddle_tune.frontend.activations import Activation
from paddle_tune.frontend.layers.gated_forward import GatedForward
from paddle_tune.frontend.layers.shortcut import Shortcut, add_shortcut
from paddle_tune.frontend.layers.symbols import still_has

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
    add_shortcut(module, Shortcut(_Plan(names, activation, run, kinds), _is_unchanged, _run))


def is_plain(module: Any, kind: Any) -> bool:
    """Whether a call of it is only that class's forward."""
    if type(module) is not kind or module._forward_pre_hooks or module._forward_hooks:
        return False
    return "forward" not in module.__dict__


def _is_unchanged(module: torch.nn.Module, plan: _Plan) -> bool:
    """Hooks and wrappers, such as LoRA's, may come at any time."""
    if modules._global_forward_pre_hooks or modules._global_forward_hooks:
        return False
    if not still_has(module, plan.names.settings):
        return False
    return all(is_plain(getattr(module, name), kind) for name, kind in plan.kinds)


def _run(module: Any, plan: _Plan, args: Any, kwargs: Any) -> Any:
    is_usual = len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor)
    return plan.run(module, plan.names, plan.activation, args[0]) if is_usual else None
