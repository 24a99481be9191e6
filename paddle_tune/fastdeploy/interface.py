"""What our quantisation methods need of FastDeploy, and the check that it is there.

FastDeploy has no registry of methods, and calls them by position, in an order that has changed.
"""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

_ROOT = "fastdeploy.model_executor"
EXPERT_METHOD = "CutlassW4AFP8MoEMethod"
DENSE_METHOD = "W4AFP8LinearMethod"

# The parameters, after self, of what we override.
_EXPERT_HOOKS = {
    "compute_ffn": "layer permute_input token_nums_per_expert expert_idx_per_token "
    "used_in_ep_low_latency estimate_total_token_nums dequant_scale max_tokens_per_expert",
    "create_weights": "layer extra_weight_attrs",
    "process_loaded_weights": "layer state_dict",
    "process_prequanted_weights": "layer state_dict is_rearrange",
    "process_weights_after_loading": "layer",
}
_DENSE_HOOKS = {
    "apply": "layer x",
    "create_weights": "layer extra_weight_attrs",
    "process_loaded_weights": "layer weights",
}
_FORWARDS = ("apply_tp", "apply_ep_prefill", "apply_ep_decode")


@dataclass(frozen=True)
class Interface:
    expert_module: ModuleType
    dense_module: ModuleType
    get_tensor: Callable[..., Any]  # From a state dict's value, or a key and the model's folder.
    free_tensor: Callable[[Any], None]
    weight_fully_copied: Callable[[Any], bool]
    tensor_tracker: Callable[..., Any]


class UnknownInterfaceError(RuntimeError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"this FastDeploy is not one that paddle_tune knows, so nothing was replaced: {reason}"
        )


def recognise() -> Interface:
    """Raises UnknownInterfaceError, with the first difference, for any other FastDeploy."""
    expert_module = _module("layers.moe.fused_moe_cutlass_backend")
    dense_module = _module("layers.quantization.w4afp8")
    experts = _attribute(expert_module, EXPERT_METHOD)
    dense = _attribute(dense_module, DENSE_METHOD)
    for method, hooks in (experts, _EXPERT_HOOKS), (dense, _DENSE_HOOKS):
        for name, parameters in hooks.items():
            _check_parameters(method, name, parameters.split())
    for name in _FORWARDS:  # Else its kernel would be handed our layout.
        _check_uses(experts, name, "compute_ffn")
    for name in EXPERT_METHOD, DENSE_METHOD:
        _check_uses(_attribute(dense_module, "W4AFP8Config"), "get_quant_method", name)
    _attribute(_attribute(_module("layers.moe.moe"), "FusedMoE"), "load_experts_weight")
    utils = _module("utils")
    return Interface(
        expert_module,
        dense_module,
        _attribute(_module("layers.utils"), "get_tensor"),
        _attribute(utils, "free_tensor"),
        _attribute(utils, "weight_fully_copied"),
        _attribute(utils, "TensorTracker"),
    )


def import_if_present(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # It is there, and one of its own imports failed.
        return None


def _module(name: str) -> ModuleType:
    module = import_if_present(f"{_ROOT}.{name}")
    if module is None:
        raise UnknownInterfaceError(f"it has no module {_ROOT}.{name}")
    return module


def _attribute(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise UnknownInterfaceError(f"{owner.__name__} has no {name}")
    return getattr(owner, name)


def _theirs(owner: type, name: str) -> Any:
    """FastDeploy's own function, also where `owner` is already our subclass."""
    original = next(it for it in owner.__mro__ if not it.__module__.startswith("paddle_tune."))
    return inspect.unwrap(_attribute(original, name))


def _check_parameters(owner: type, name: str, expected: list[str]) -> None:
    found = list(inspect.signature(_theirs(owner, name)).parameters)[1:]
    if found != expected:
        raise UnknownInterfaceError(
            f"{owner.__name__}.{name} takes ({', '.join(found)}), not ({', '.join(expected)})"
        )


def _check_uses(owner: type, name: str, used: str) -> None:
    if used not in _theirs(owner, name).__code__.co_names:
        raise UnknownInterfaceError(f"{owner.__name__}.{name} does not use {used}")
