"""Runs a model's gated MLPs, dense or shared experts, as one op each."""

from typing import Any

import torch

from paddle_tune.frontend.activations import PLAIN_SWIGLU, Activation, Geglu
from paddle_tune.frontend.layers.gated_forward import GatedForward, gated_forward
from paddle_tune.frontend.layers.mlp import mlp
from paddle_tune.torch._mlp import fuse, is_plain
from paddle_tune.torch.nn import QuantizedLinear
from paddle_tune.transformers.fusion import FusedPart

# The classes whose every instance computes the same.
_ACTIVATIONS: dict[str, Activation] = {
    "torch.nn.modules.activation.SiLU": PLAIN_SWIGLU,
    "transformers.activations.SiLUActivation": PLAIN_SWIGLU,
    "transformers.activations.GELUActivation": Geglu(),
    "transformers.activations.GELUTanh": Geglu("tanh"),
    "transformers.activations.NewGELUActivation": Geglu("tanh"),
}


def fuse_mlps(model: torch.nn.Module) -> None:
    for module in model.modules():
        children = dict(module.named_children())
        if type(children.get("gate_up_proj")) is not QuantizedLinear or "forward" in vars(module):
            continue
        names = gated_forward(module, type(module).forward, {})
        if names is None or names.activates_both:
            continue
        kind = type(children[names.activation])
        activation = _ACTIVATIONS.get(f"{kind.__module__}.{kind.__name__}")
        inputs = FusedPart if len(names.inputs) == 2 else QuantizedLinear
        are_ours = all(type(children[it]) is inputs for it in names.inputs)
        if activation and are_ours and type(children[names.down]) is QuantizedLinear:
            fuse(module, names, activation, _run)


def _run(module: Any, names: GatedForward, activation: Activation, x: torch.Tensor) -> Any:
    gate_up = getattr(module, names.inputs[0])
    if len(names.inputs) == 2:
        gate, up = gate_up, getattr(module, names.inputs[1])
        gate_up = gate.layer
        if gate._product is not up._product or not is_plain(gate_up, QuantizedLinear):
            return None
        if gate.start != 0 or 2 * up.start != gate_up.out_features:
            return None
    return mlp(gate_up, getattr(module, names.down), activation, x)
