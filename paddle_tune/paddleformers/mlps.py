"""Runs a Paddle model's gated MLPs as one op each, where gate and up are one layer."""

import inspect
from types import SimpleNamespace
from typing import Any, NamedTuple

from paddle_tune.frontend.activations import PLAIN_SWIGLU, Activation, Geglu
from paddle_tune.frontend.layers.gated_forward import GatedForward, gated_forward
from paddle_tune.frontend.layers.mlp import mlp
from paddle_tune.frontend.layers.shortcut import Child, Shortcut, add_shortcut, are_unchanged
from paddle_tune.frontend.layers.symbols import PLAIN_VALUES, still_has, trace
from paddle_tune.nn import QuantizedLinear
from paddle_tune.ops._paddle import paddle
from paddle_tune.ops._private import has_forward_hooks

_FUNCTIONAL = SimpleNamespace(
    silu=lambda x, inplace=False, name=None: x.given_to("silu"),
    gelu=lambda x, approximate, name=None: x.given_to(f"gelu_{approximate}"),
)
_HELPERS = {"F": _FUNCTIONAL, "nn": SimpleNamespace(functional=_FUNCTIONAL)}
_ACTIVATIONS: dict[str, Activation] = {
    "silu<x>": PLAIN_SWIGLU,
    **dict.fromkeys(["gelu_False<x>", "gelu_none<x>"], Geglu()),
    **dict.fromkeys(["gelu_True<x>", "gelu_tanh<x>"], Geglu("tanh")),
}


class _Plan(NamedTuple):
    names: GatedForward
    activation: Activation
    children: tuple[Child, ...]


def fuse_mlps(model: Any) -> None:
    for module in model.sublayers(include_self=True):
        has_ours = any(type(it) is QuantizedLinear for it in module.children())
        if has_ours and "forward" not in vars(module) and (plan := _plan(module)):
            signature = inspect.signature(type(module).forward)
            add_shortcut(module, Shortcut(plan, _is_unchanged, _run))
            type(module).forward.__signature__ = signature  # jit.save matches its specs to this.


def _plan(module: Any) -> _Plan | None:
    forward = type(module).forward
    scope = getattr(forward, "__globals__", {})
    swiglus = [name for name, it in scope.items() if it is paddle.nn.functional.swiglu]
    names = gated_forward(module, forward, {"getattr": getattr}, PLAIN_VALUES, functions=swiglus)
    if names is None or len(names.inputs) != 1:
        return None
    layers = tuple(Child(it, QuantizedLinear.forward) for it in (*names.inputs, names.down))
    if any(type(getattr(module, it.name, None)) is not QuantizedLinear for it in layers):
        return None
    child: Any = getattr(module, names.activation, None)
    if names.activates_both:
        return _Plan(names, PLAIN_SWIGLU, layers) if child is None else None
    if not type(child).__module__.startswith(("paddle.", "paddleformers.")):
        return None  # Another's F may be anything.
    activate = type(child).forward
    text, settings = trace(child, activate, _HELPERS, {})
    if text not in _ACTIVATIONS:
        return None
    return _Plan(names, _ACTIVATIONS[text], (*layers, Child(names.activation, activate, settings)))


def _is_unchanged(module: Any, plan: _Plan) -> bool:
    has_settings = still_has(module, plan.names.settings)
    return has_settings and are_unchanged(module, plan.children, has_forward_hooks)


def _run(module: Any, plan: _Plan, args: Any, kwargs: Any) -> Any:
    if len(args) != 1 or kwargs:
        return None
    gate_up, down = getattr(module, plan.names.inputs[0]), getattr(module, plan.names.down)
    return mlp(gate_up, down, plan.activation, args[0])


paddle.jit.not_to_static(_run)  # It branches on no tensor's value.
