"""Quantises a torch model's linear layers and experts in place."""

import copy
import sys
from collections import Counter
from typing import Any

import torch
from tqdm import tqdm

from paddle_tune.checkpoint.folder import naming
from paddle_tune.checkpoint.scheme import FP8_BLOCK
from paddle_tune.errors import InputError
from paddle_tune.frontend.models import (
    DOES_MORE,
    TIED,
    Skip,
    float_bias,
    float_weight,
    left_alone,
    quantizable,
)
from paddle_tune.torch.nn import QuantizedLinear, QuantizedMoE
from paddle_tune.torch.ops import QuantizedWeight
from paddle_tune.transformers import fusion, modules
from paddle_tune.transformers.mlps import fuse_mlps
from paddle_tune.weights import Format


def quantize_model(model: Any, format: Format, method: str, skip: Skip) -> Any:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if modules.is_linear(model):
        raise InputError("the model is one linear layer; use QuantizedLinear.from_linear")
    is_pretrained = isinstance(
        model, getattr(sys.modules.get("transformers"), "PreTrainedModel", ())
    )
    chosen = _chosen(model, format, skip)
    fusable = {name for name, it in chosen.items() if is_pretrained and _can_fuse(it, format)}
    groups = [*fusion.groups(model, dict.fromkeys(it for it in chosen if it in fusable))]
    groups += [[it] for it in chosen if it not in fusable]

    # The model changes only once every layer is made.
    layers: dict[tuple[torch.nn.Module, ...], torch.nn.Module] = {}
    for group in tqdm(groups, "Quantising", unit="layer", disable=None):
        if (parts := tuple(chosen[it] for it in group)) not in layers:  # It may have two names.
            with naming(*group):
                make = _linear if modules.is_linear(parts[0]) else _experts
                layers[parts] = make(parts, format, method)
    for group in groups:
        fusion.install(model, group, layers[tuple(chosen[it] for it in group)])
    if is_pretrained:
        from paddle_tune.transformers.saving import make_savable

        fuse_mlps(model)
        make_savable(model)
    return model.requires_grad_(False)


def _chosen(model: Any, format: Format, skip: Skip) -> dict[str, torch.nn.Module]:
    named = dict(model.named_modules(remove_duplicate=False))
    skipped = {named[it] for it in left_alone(named, skip)}
    if hasattr(model, "get_output_embeddings"):
        skipped.add(model.get_output_embeddings())
    owners = Counter(it for module in model.modules() for it in module.parameters(recurse=False))
    reasons: dict[str, str | None] = {}
    for name, module in named.items():
        if module in skipped or not (modules.is_linear(module) or modules.is_experts(module)):
            continue
        parameters = list(module.parameters(recurse=False))
        if any(it.is_meta for it in parameters):
            raise InputError(f"layer {name}: its weights are on the meta device; load them first")
        if any(owners[it] > 1 for it in parameters):
            reasons[name] = TIED
        elif not modules.is_replaceable(model, name):
            reasons[name] = DOES_MORE
        else:
            reasons[name] = _why_unsupported(module, format)
    return {name: named[name] for name in quantizable(reasons)}


def _why_unsupported(module: torch.nn.Module, format: Format) -> str | None:
    if modules.is_linear(module):
        return format.why_unsupported(modules.matrix_of(module).shape)
    try:
        modules.activation_of(module)
    except InputError as error:
        return str(error).partition(";")[0]
    gate_up, down = (it.shape for it in modules.stacks_of(module))
    if format.weight_format == "fp8_block" and down[1] % FP8_BLOCK:
        return f"gate and up would share a block of scales, as their width is {down[1]}"
    return format.why_unsupported(gate_up) or format.why_unsupported(down)


def _can_fuse(module: torch.nn.Module, format: Format) -> bool:
    if not modules.is_linear(module):
        return False
    return format.weight_format != "fp8_block" or not modules.matrix_of(module).shape[1] % FP8_BLOCK


def _quantized(w: torch.Tensor, format: Format, method: str) -> QuantizedWeight:
    options: Any = {"groupsize": format.groupsize, "input_format": format.input_format}
    return QuantizedWeight.quantize(w, format.weight_format, method=method, **options)


def _linear(parts: tuple[Any, ...], format: Format, method: str) -> torch.nn.Module:
    """The parts are quantised together, as vLLM wants one NVFP4 scale for a fused layer."""
    matrices, bias = [modules.matrix_of(it) for it in parts], None
    if any(it.bias is not None for it in parts):
        pairs = zip(parts, matrices, strict=True)
        bias = torch.cat(
            [w.new_zeros(w.shape[1]) if it.bias is None else it.bias for it, w in pairs]
        )
    w = matrices[0] if len(parts) == 1 else torch.cat([it.T for it in matrices]).T
    return QuantizedLinear.from_weight(_quantized(w, format, method), bias)


def _experts(parts: tuple[Any, ...], format: Format, method: str) -> torch.nn.Module:
    (module,) = parts
    gate_up, down = modules.stacks_of(module)
    biases = {}
    if module.has_bias:
        biases["gate_up_bias"] = modules.gate_first(module, module.gate_up_proj_bias)
        biases["down_bias"] = module.down_proj_bias
    return QuantizedMoE.from_weights(
        _quantized(modules.gate_first(module, gate_up), format, method),
        _quantized(down, format, method),
        activation=modules.activation_of(module),
        **biases,
    )


def dequantized(model: Any, in_float32: bool = True) -> Any:
    """A copy whose linear layers are torch's: the yardstick of our activations and kernels.

    It keeps our MoE layers.
    """
    model = copy.deepcopy(model).float() if in_float32 else copy.deepcopy(model)
    dtype = torch.float32 if in_float32 else model.dtype
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            linear = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
            weight = torch.from_numpy(float_weight(layer)).to(layer.weight.device)
            linear.weight = torch.nn.Parameter(weight.T, False)
            bias = float_bias(layer)
            linear.bias = None if bias is None else torch.nn.Parameter(bias, False)
            linear.to(dtype)
            owner = model.get_submodule(name.rpartition(".")[0])
            for part in owner.children():
                if isinstance(part, fusion.FusedPart) and part.layer is layer:
                    part._product.layer = linear
            modules.replace(model, name, linear)
    return model
