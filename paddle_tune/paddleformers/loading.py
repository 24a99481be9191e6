"""Loads a quantised checkpoint into PaddleFormers' own model.

The model is built lazily, so the 16-bit weights that we replace are never allocated. The library's
loader has no hook for that, so the other tensors are set here too, by its name mappings.
"""

from typing import Any

import numpy as np
import paddleformers.transformers as library
from paddleformers.generation import GenerationConfig
from paddleformers.transformers.model_utils import dtype_guard, no_init_weights
from tqdm import tqdm

from paddle_tune.checkpoint import Checkpoint
from paddle_tune.checkpoint.folder import naming
from paddle_tune.checkpoint.tensor_files import read_object
from paddle_tune.errors import InputError, excerpt
from paddle_tune.frontend.models import (
    UNUSED_TENSOR,
    check_linear,
    open_checkpoint,
    quantized_layers,
    with_channels,
)
from paddle_tune.nn import QuantizedLinear
from paddle_tune.ops._paddle import paddle
from paddle_tune.ops._shared import shared
from paddle_tune.paddleformers.mlps import fuse_mlps
from paddle_tune.paddleformers.quantizing import is_replaceable, refuse_export, replace
from paddle_tune.paddleformers.sources import Source, Sources
from paddle_tune.store.files import StrPath
from paddle_tune.weights import Format

# CPU Paddle has neither the fused kernels nor most of the 16-bit ones.
_ON_THE_CPU = {"fuse_rms_norm": False, "apply_rope_fusion": False, "fuse_swiglu": False}
_ON_THE_CPU |= {"_attn_implementation": "eager", "dtype": "float32"}  # type: ignore[dict-item]
_IMPLIED = ("convert_from_hf", "low_cpu_mem_usage", "load_checkpoint_format")


def from_pretrained(
    folder: StrPath, input_format: str | None, model_class: Any, options: dict[str, Any]
) -> Any:
    Format.of(input_format=input_format)
    checkpoint = open_checkpoint(folder, options)
    quantized = set(quantized_layers(checkpoint))
    model = _empty_model(checkpoint, model_class, options)
    sources = Sources(model._gen_aoa_config(model.config)["aoa_statements"])
    used: set[str] = set()
    for name, linear in tqdm(list(model.named_sublayers()), "Packing weights", disable=None):
        if not isinstance(linear, paddle.nn.Linear):
            continue
        source = sources.of(f"{name}.weight")
        layers = [it.removesuffix(".weight") for it in source.keys]
        if not quantized.isdisjoint(layers):
            if not (source.is_transposed and is_replaceable(model, name)):
                raise InputError(f"layer {name}: PaddleFormers does not run it as a plain product")
            replace(model, name, _linear(checkpoint, layers, source, linear, input_format))
            used.update(key for it in layers for key in checkpoint.tensors.starting_with(it + "."))
    if stray := sorted(it for it in quantized if _is_needed(checkpoint.layers[it], used, model)):
        raise InputError(
            f"layer {stray[0]}: it is quantised, but {type(model).__name__} has no linear layer "
            "for it; load this model with paddle_tune.torch.nn.from_pretrained"
        )
    used |= _load_floats(model, checkpoint, sources)
    if stray := sorted(it for it in checkpoint.tensors.names if _is_needed(it, used, model)):
        raise InputError(
            f"the checkpoint has the tensor {stray[0]}, which {type(model).__name__} would not "
            "apply; export the model without it"
        )
    if (path := checkpoint.folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_dict(read_object(path))
    fuse_mlps(model)
    refuse_export(model)
    model.eval()
    return model


def _empty_model(checkpoint: Checkpoint, model_class: Any, options: dict[str, Any]) -> Any:
    fields = read_object(checkpoint.folder / "config.json")
    for key in "quantization_config", "compression_config":
        fields.pop(key, None)
    if model_class is None:
        name = "".join(checkpoint.config.texts("architectures")[:1])
        if not (model_class := getattr(library, name, None)):
            raise InputError(f"PaddleFormers has no model {excerpt(name)}; give a model_class")
        if getattr(model_class, "is_fleet", False):  # That one is for training in PaddleFleet.
            model_class = getattr(library, f"{name}Deprecated", model_class)
    config = options.pop("config", None) or model_class.config_class.from_dict(fields)
    defaults = _ON_THE_CPU if paddle.get_device() == "cpu" else {}
    if "attn_implementation" in options:
        options["_attn_implementation"] = options.pop("attn_implementation")
    for key, value in (defaults | options).items():
        if not (hasattr(config, key) or key in _ON_THE_CPU or key in _IMPLIED):
            raise InputError(f"{type(config).__name__} has no field {key}; leave it out")
        if key not in _IMPLIED:
            setattr(config, key, value)
    if getattr(model_class, "is_fleet", False) or config.tensor_model_parallel_size > 1:
        raise InputError("from_pretrained loads neither PaddleFleet nor tensor-parallel models")
    config.dtype = config.dtype or paddle.get_default_dtype()
    with no_init_weights(), paddle.LazyGuard(), dtype_guard(config.dtype):
        return model_class(config)


def _linear(
    checkpoint: Checkpoint, layers: list[str], source: Source, linear: Any, input_format: str | None
) -> QuantizedLinear:
    layer = QuantizedLinear.from_checkpoint(checkpoint, layers, input_format=input_format)
    channels, (k, n) = source.order([checkpoint.matrix(it).n for it in layers]), linear.weight.shape
    with naming(*layers):
        check_linear(checkpoint, layers, channels, (n, k), linear.bias is not None)
    return with_channels(layer, channels)


def _load_floats(model: Any, checkpoint: Checkpoint, sources: Sources) -> set[str]:
    """Returns the stored tensors that it took."""
    ours = {name for name, it in model.named_sublayers() if isinstance(it, QuantizedLinear)}
    tensors, used = checkpoint.tensors, set[str]()
    names: dict[int, tuple[Any, list[str]]] = {}  # Tied tensors have several.
    for key, tensor in model.state_dict().items():
        if key.rpartition(".")[0] not in ours:
            names.setdefault(id(tensor), (tensor, []))[1].append(key)
    for tensor, keys in names.values():
        choices = [*map(sources.of, keys), *(Source([it]) for it in keys[1:])]
        if not (stored := [it for it in choices if all(key in tensors for key in it.keys)]):
            raise InputError(f"{checkpoint.folder} has no tensor for {keys[0]}; download it again")
        used.update(key for it in stored for key in it.keys)
        if not (source := stored[0]).keys:
            continue
        for key in source.keys:
            tensors.check_whole(key, may_be_zeros=len(tensors.header(key).shape) < 2)
        parts = [it.T if source.is_transposed else it for it in map(tensors.array, source.keys)]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
        if list(values.shape) != list(tensor.shape):
            raise InputError(
                f"{keys[0]} is {list(values.shape)}, but config.json makes it {list(tensor.shape)}"
            )
        if (order := source.order([it.shape[-1] for it in parts if it.ndim])) is not None:
            values = values[..., order]
        tensor.set_value(shared.storage.tensor(values.astype(shared.storage.dtype_of(tensor))))
        tensor.stop_gradient = True
    return used


def _is_needed(key: str, used: set[str], model: Any) -> bool:
    """Whether leaving this stored tensor out could change the logits."""
    layer = key.partition("layers.")[2].partition(".")[0]
    is_past_the_end = layer.isdigit() and int(layer) >= model.config.num_hidden_layers
    return not (key in used or is_past_the_end or UNUSED_TENSOR.search(key) or "inv_freq" in key)
