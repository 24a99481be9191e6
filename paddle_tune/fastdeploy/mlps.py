"""Runs FastDeploy's gated MLPs, dense or shared experts, as one op each.

The down layer is still called, so its all-reduce stays FastDeploy's. It gets the gate_up layer and
x in place of its input, and hands that pair to our method, which runs both GEMMs.
"""

import dis
import inspect
from types import SimpleNamespace
from typing import Any, NamedTuple

from paddle_tune.fastdeploy import report
from paddle_tune.fastdeploy.method import dtype_name
from paddle_tune.frontend.layers.gated_forward import GatedForward, gated_forward
from paddle_tune.frontend.layers.mlp import why_gemms_apart
from paddle_tune.frontend.layers.shortcut import Child, Shortcut, add_shortcut, are_unchanged, runs
from paddle_tune.frontend.layers.symbols import PLAIN_VALUES, Symbol, still_has, trace
from paddle_tune.ops._private import has_forward_hooks
from paddle_tune.ops._shared import shared


class _Plan(NamedTuple):
    names: GatedForward
    children: tuple[Child, ...]
    apply: Any  # Our linear methods'.
    x_name: str
    dtype: str


def fuse_once_loaded(module: Any, layer: Any, apply: Any) -> None:
    """Call it when a layer of ours in the module has got its weight."""
    if not (hasattr(module, "up_gate_proj") or hasattr(module, "gate_up_proj")):
        return
    methods: list[Any] = [getattr(it, "quant_method", None) for it in module.children()]
    if not any(runs(it, "apply", apply) and it._weight is None for it in methods):
        report.running_mlp(layer, _fuse(module, apply))


def _fuse(module: Any, apply: Any) -> str | None:
    """Returns why the layers stay apart, if they do."""
    forward = type(module).forward
    x_name, *others = [*inspect.signature(forward).parameters][1:] or [""]
    names = gated_forward(module, forward, {}, PLAIN_VALUES, unused=len(others))
    if not (names and names.activates_both) or "forward" in vars(module) or _uses(forward, others):
        return f"{type(module).__name__} does more than call gate_up, an activation and down"
    if not _are_ours(module, names, apply):
        return "a projection is not ours"
    gate_up, down = getattr(module, names.inputs[0]), getattr(module, names.down)
    first, second = gate_up.quant_method._weight, down.quant_method._weight
    input_formats, dtype = (first.input_format, second.input_format), dtype_name(down._dtype)
    if reason := why_gemms_apart((first.shape, second.shape), input_formats, dtype):
        return reason
    children = []
    for name, helpers, text, job in (
        (names.inputs[0], {}, "gemm<x>", "a GEMM"),
        (names.activation, {"fused_bias_act": _fused_bias_act}, "swiglu<x>", "plain SwiGLU"),
        (names.down, _ALL_REDUCE, "gemm<x>", "a GEMM and its all-reduce"),
    ):
        child = getattr(module, name)
        function = getattr(child.forward, "__func__", None)  # Each sets its platform's on itself.
        found = trace(child, function, helpers, _MEMBERS)
        if found.text != text or not function.__module__.startswith("fastdeploy."):
            return f"its {name} is not just {job}"
        children.append(Child(name, function, found.settings))
    plan = _Plan(names, (*children,), apply, x_name, dtype)
    add_shortcut(module, Shortcut(plan, _is_unchanged, _run))
    return None


def _uses(forward: Any, parameters: list[str]) -> bool:
    """Most MLPs take a forward_meta, and ignore it."""
    used = set(forward.__code__.co_cellvars)
    for it in dis.get_instructions(forward):
        if it.opcode in dis.haslocal:
            used.update(it.argval if isinstance(it.argval, tuple) else [it.argval])
    return not used.isdisjoint(parameters)


def _fused_bias_act(
    x: Symbol, *, act_method: str, compute_dtype: str, quant_scale: float, **others: Any
) -> Symbol | None:
    """Without a quant_scale, the quantiser's other settings do nothing."""
    unused = "quant_round_type", "quant_max_bound", "quant_min_bound"
    is_plain = quant_scale == -1 and all(others[it] is None for it in others.keys() - unused)
    return x.given_to(act_method) if is_plain else None


def _all_reduce(out: Symbol, *group: Any) -> Symbol:
    if out.text != "gemm<x>":
        raise TypeError
    return out


_ALL_REDUCE = {"tensor_model_parallel_all_reduce": _all_reduce}
_MEMBERS = {
    "quant_method": SimpleNamespace(apply=lambda layer, x: x.given_to("gemm")),
    "tp_group": Symbol("group"),
}


def _are_ours(module: Any, names: GatedForward, apply: Any) -> bool:
    layers = (getattr(module, it) for it in (*names.inputs, names.down))
    return all(runs(getattr(it, "quant_method", None), "apply", apply) for it in layers)


def _is_unchanged(module: Any, plan: _Plan) -> bool:
    return (
        still_has(module, plan.names.settings)
        and are_unchanged(module, plan.children, has_forward_hooks)
        and _are_ours(module, plan.names, plan.apply)
    )


def _run(module: Any, plan: _Plan, args: Any, kwargs: Any) -> Any:
    x = args[0] if args else kwargs.get(plan.x_name)
    if shared.result_dtype(x, "") != plan.dtype:
        return None
    return getattr(module, plan.names.down)((getattr(module, plan.names.inputs[0]), x))
