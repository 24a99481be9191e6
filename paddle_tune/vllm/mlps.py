"""Runs vLLM's gated MLPs, dense or shared experts, as one op each."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

from paddle_tune.frontend.activations import PLAIN_SWIGLU, Activation, Geglu, Swiglu
from paddle_tune.frontend.layers.gated_forward import GatedForward, gated_forward
from paddle_tune.frontend.layers.mlp import mlp, why_apart
from paddle_tune.torch._mlp import fuse
from paddle_tune.vllm.source import NotServed

# It only activates unless the next layer takes vLLM's own quantised input, which ours never do.
_HELPERS = {"maybe_fused_act_quant": lambda activation, x, linear: activation(x)}
_ACTIVATIONS: dict[str, Callable[[Any], Activation | None]] = {
    "SiluAndMul": lambda it: PLAIN_SWIGLU,
    "SiluAndMulWithClamp": lambda it: Swiglu(*map(float, (it.alpha, it.swiglu_limit, it.beta))),
    "GeluAndMul": lambda it: Geglu(it.approximate),
    "ActAndMulQuant": lambda it: _activation(it.act),
}
_parents: weakref.WeakKeyDictionary[Any, weakref.ref[Any] | None] = weakref.WeakKeyDictionary()


def follow(layer: torch.nn.Module) -> None:
    """vLLM shows a method only its layer, so torch is asked to say which module takes that."""
    _watch_registrations()
    _parents[layer] = None


@cache
def _watch_registrations() -> None:
    def note(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        if isinstance(child, MergedColumnParallelLinear | RowParallelLinear) and child in _parents:
            _parents[child] = weakref.ref(parent)

    torch.nn.modules.module.register_module_module_registration_hook(note)


def completed_mlp(layer: torch.nn.Module) -> Any:
    """The MLP that holds this layer, if that was the last of ours in it to be loaded."""
    reference = _parents.pop(layer, None)
    parent = reference() if reference else None
    if parent is None or not hasattr(parent, "gate_up_proj"):
        return None
    return None if any(it in _parents for it in parent.children()) else parent


def fuse_mlp(module: Any, dtype: str) -> None:
    """Raises NotServed unless the op computes what the module does."""
    kind: Any = type(module)
    if own := vars(module).get("forward"):  # As vLLM's transformers backend rewrites it.
        if getattr(own, "__self__", None) is not module:
            raise NotServed("its forward is wrapped")
        kind = _with_forward(kind, own.__func__)
    names = gated_forward(module, kind.forward, _HELPERS)
    if names is None or not names.activates_both:
        raise NotServed(f"{kind.__name__} does more than call gate_up, an activation and down")
    if (activation := _activation(child := getattr(module, names.activation))) is None:
        raise NotServed(f"its activation is {type(child).__name__}")
    _check_layers(getattr(module, names.inputs[0]), getattr(module, names.down), dtype)
    vars(module).pop("forward", None)
    module.__class__ = kind
    fuse(module, names, activation, _run)


@cache
def _with_forward(base: type, forward: Any) -> Any:
    return type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})


def _activation(module: torch.nn.Module) -> Activation | None:
    kind = type(module)
    known = _ACTIVATIONS.get(kind.__name__) if kind.__module__.startswith("vllm.") else None
    return known(module) if known else None


def _check_layers(gate_up: Any, down: Any, dtype: str) -> None:
    is_usual = type(gate_up) is MergedColumnParallelLinear and type(down) is RowParallelLinear
    if not (is_usual and hasattr(gate_up, "paddle_tune") and hasattr(down, "paddle_tune")):
        raise NotServed("its projections are not a column-parallel and a row-parallel one of ours")
    if reason := why_apart(gate_up.paddle_tune, down.paddle_tune, dtype):
        raise NotServed(reason)
    exchanges = down.tp_size > 1 and (gate_up.gather_output or not down.input_is_parallel)
    halves = [down.input_size_per_partition] * 2
    if exchanges or gate_up.tp_size != down.tp_size or [*gate_up.output_partition_sizes] != halves:
        raise NotServed("its projections are not split alike")
    for layer, adds in (gate_up, True), (down, down.tp_rank == 0):
        if layer.bias is not None and (
            layer.skip_bias_add or adds == (layer.paddle_tune.bias is None)
        ):
            raise NotServed("a bias is added outside its GEMM")


def _run(module: Any, names: GatedForward, activation: Activation, x: torch.Tensor) -> Any:
    gate_up, down = getattr(module, names.inputs[0]), getattr(module, names.down)
    out = mlp(gate_up.paddle_tune, down.paddle_tune, activation, x)
    if out is not None and down.reduce_results and down.tp_size > 1:
        return tensor_model_parallel_all_reduce(out)
    return out
