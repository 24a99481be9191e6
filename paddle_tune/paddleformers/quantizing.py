"""Quantises a Paddle model's linear layers and experts in place."""

from collections import Counter
from typing import Any

from tqdm import tqdm

from paddle_tune.checkpoint.folder import naming
from paddle_tune.errors import InputError
from paddle_tune.frontend.models import (
    DOES_MORE,
    TIED,
    Skip,
    left_alone,
    quantizable,
    reads_weight,
)
from paddle_tune.nn import QuantizedLinear
from paddle_tune.ops._paddle import paddle
from paddle_tune.paddleformers.mlps import fuse_mlps
from paddle_tune.weights import Format


def quantize_model(model: Any, format: Format, method: str, skip: Skip) -> Any:
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, not {type(model).__name__}")
    if isinstance(model, paddle.nn.Linear):
        raise InputError("the model is one linear layer; use QuantizedLinear.from_linear")
    chosen = _chosen(model, format, skip)
    options: Any = {"groupsize": format.groupsize, "input_format": format.input_format}
    # The model changes only once every layer is made.
    layers = {}
    for name, linear in tqdm(chosen.items(), "Quantising", unit="layer", disable=None):
        if id(linear) not in layers:  # It may have two names.
            with naming(name):
                layers[id(linear)] = QuantizedLinear.from_linear(
                    linear, format.weight_format, method=method, **options
                )
    for name, linear in chosen.items():
        replace(model, name, layers[id(linear)])
    for parameter in model.parameters():
        parameter.stop_gradient = True
    fuse_mlps(model)
    refuse_export(model)
    return model


def refuse_export(model: Any) -> None:
    """PaddleFormers would write our packed codes as if they were float weights."""
    if hasattr(model, "save_pretrained"):
        model.save_pretrained = _no_export


def _no_export(*arguments: Any, **options: Any) -> None:
    raise InputError(
        "a quantised PaddleFormers model has no save_pretrained; save its state_dict(), or "
        "quantise and save the model with paddle_tune.torch.nn, whose checkpoint loads here"
    )


def _chosen(model: Any, format: Format, skip: Skip) -> dict[str, Any]:
    named = dict(model.named_sublayers(remove_duplicate=False))
    skipped = {id(named[it]) for it in left_alone(named, skip)}
    owners = Counter(id(it) for layer in model.sublayers() for it in layer._parameters.values())
    reasons: dict[str, str | None] = {}
    for name, layer in named.items():
        if id(layer) in skipped:
            continue
        if any(it is not None and it.ndim == 3 for it in layer._parameters.values()):
            if name.endswith("experts"):
                reasons[name] = "only experts that are linear layers are quantised in Paddle"
        elif isinstance(layer, paddle.nn.Linear):
            if owners[id(layer.weight)] > 1:
                reasons[name] = TIED
            elif not is_replaceable(model, name):
                reasons[name] = DOES_MORE
            else:
                reasons[name] = format.why_unsupported(layer.weight.shape)
    return {name: named[name] for name in quantizable(reasons)}


def is_replaceable(model: Any, name: str) -> bool:
    parent, child = _parent_of(model, name)
    layer = parent._sub_layers[child]
    if QuantizedLinear._has_forward_hooks(layer) or QuantizedLinear._has_own_forward(layer):
        return False
    return not reads_weight(parent, child)


def replace(model: Any, name: str, layer: Any) -> None:
    parent, child = _parent_of(model, name)
    parent.add_sublayer(child, layer)


def _parent_of(model: Any, name: str) -> tuple[Any, str]:
    *path, child = name.split(".")
    for step in path:
        model = model._sub_layers[step]
    return model, child
