"""Loads a quantised checkpoint into transformers' own model.

transformers builds the model on the meta device. Our hook takes the parameters out of the modules
that are stored quantised, so the library loads only the rest. Our layers then take their places.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open
from tqdm import tqdm
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.utils.quantization_config import QuantizationConfigMixin

from paddle_tune.checkpoint import Checkpoint
from paddle_tune.checkpoint.folder import naming
from paddle_tune.checkpoint.linear import plan_linear
from paddle_tune.checkpoint.structure import EXPERT_FAMILIES
from paddle_tune.checkpoint.tensors import DTYPES
from paddle_tune.errors import InputError
from paddle_tune.frontend.models import (
    check_linear,
    float_bias,
    float_weight,
    open_checkpoint,
    quantized_layers,
    with_channels,
)
from paddle_tune.store.files import StrPath
from paddle_tune.torch.nn import QuantizedLinear, QuantizedMoE
from paddle_tune.transformers import fusion, modules, names
from paddle_tune.transformers.mlps import fuse_mlps
from paddle_tune.transformers.saving import make_savable
from paddle_tune.weights import Format

_METHOD = "paddle_tune"
_SPREADS = ("auto", "balanced", "balanced_low_0", "sequential")
_PARALLEL_OPTIONS = ("tp_plan", "tp_size", "distributed_config", "device_mesh")
_REFUSED_OPTIONS = ("quantization_config", "gguf_file", "variant", "ignore_mismatched_sizes")
_AUTO_CLASSES = ("CausalLM", "ImageTextToText", "Seq2SeqLM")
_THREADS = 4  # One layer's reading and upload overlap the packing of another.


class _Plan(QuantizationConfigMixin):  # type: ignore[misc]
    """Passed as the quantization_config. The hook notes in it where our layers go."""

    def __init__(self, checkpoint: Checkpoint, reserves_memory: bool) -> None:
        self.quant_method, self.checkpoint = _METHOD, checkpoint
        self.layers, self.reserves_memory = quantized_layers(checkpoint), reserves_memory
        self.origins: dict[str, names.Origin] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Plan":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Hook(HfQuantizer):  # type: ignore[misc]
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._model = model
        if any(".experts.0." in it for it in self.quantization_config.layers):
            for name, module in list(model.named_modules()):
                # Llama 4's experts are none that our MoE layer computes, but have linear layers.
                patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
                if patch and not hasattr(module, "has_gate"):
                    model.set_submodule(name, patch["module_name"](model.config.get_text_config()))

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        model, plan = self._model, self.quantization_config
        tensors = plan.checkpoint.tensors
        plan.origins = names.origins(model, plan.checkpoint, plan.layers, conversions)
        for name, origin in plan.origins.items():
            module = model.get_submodule(name)
            own = (key for it in origin.layers for key in tensors.starting_with(it + "."))
            headers = map(tensors.header, own if plan.reserves_memory else ())
            sizes = (math.prod(it.shape) * DTYPES[it.dtype]().nbytes for it in headers)
            _vacate(module, sum(sizes))
            if model.all_tied_weights_keys.pop(f"{name}.weight", None):
                for config in model.config, model.config.get_text_config():
                    config.tie_word_embeddings = False
        return conversions


def _vacate(module: torch.nn.Module, size: int) -> None:
    """The parameters stay as plain meta tensors, since a parent's initialiser may touch them.

    The buffer `room` makes a device map count our layer, and then shows where it was put.
    """
    for name, parameter in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        setattr(module, name, parameter.detach())
        getattr(module, name)._is_hf_initialized = True
    module.register_buffer("room", torch.empty(size, dtype=torch.uint8, device="meta"), False)
    module._is_hf_initialized = True


def from_pretrained(
    folder: StrPath, input_format: str | None, model_class: Any, options: dict[str, Any]
) -> Any:
    Format.of(input_format=input_format)
    for key in (*_PARALLEL_OPTIONS, *_REFUSED_OPTIONS):
        if options.get(key):
            raise InputError(f"from_pretrained does not take {key}; leave it out")
    checkpoint = open_checkpoint(folder, options)
    device_map = options.get("device_map")
    is_spread = isinstance(device_map, dict) or device_map in _SPREADS
    device = None if is_spread else options.pop("device_map", None)  # It needs no accelerate.
    plan = _Plan(checkpoint, is_spread)
    config = _config(checkpoint, options)
    wants_report = options.pop("output_loading_info", False)
    if (checkpoint.folder / "generation_config.json").is_file():
        stored = transformers.GenerationConfig.from_pretrained(checkpoint.folder)
        options.setdefault("generation_config", stored)
    model, report = (model_class or _model_class(config, options)).from_pretrained(
        None,
        config=config,
        state_dict=_float_tensors(checkpoint, plan.layers),
        quantization_config=plan,
        output_loading_info=True,
        **options,
    )
    names.check_unused(model, report["unexpected_keys"])
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{checkpoint.folder} has no tensor for {missing[0]} of {type(model).__name__}; "
            "download it again, or give the model_class that it was saved from"
        )
    conversions = model._weight_conversions  # Saving undoes them.
    model.hf_quantizer.remove_quantization_config(model)
    model._weight_conversions = conversions
    model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
    _install_layers(model if device is None else model.to(device), plan, input_format)
    fuse_mlps(model)
    make_savable(model.requires_grad_(False))
    return (model, report) if wants_report else model


def _config(checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    """Without the quantisation settings. It takes the options that override its fields."""
    config = options.pop("config", None) or checkpoint.folder
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        own = ("dtype", "torch_dtype", "trust_remote_code")
        fields = {key: options.pop(key) for key in list(options) if key not in own}
        trust = options.get("trust_remote_code")
        config, unused = transformers.AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, trust_remote_code=trust, **fields
        )
        options.update({key: it for key, it in fields.items() if key in unused})
    for it in config, config.get_text_config(decoder=True):
        for key in "quantization_config", "compression_config":
            vars(it).pop(key, None)
    return config


def _model_class(config: Any, options: dict[str, Any]) -> Any:
    remote = getattr(config, "auto_map", {}) if options.get("trust_remote_code") else {}
    autos = [f"AutoModelFor{it}" for it in _AUTO_CLASSES]
    if reference := next(filter(None, map(remote.get, [*autos, "AutoModel"])), None):
        return get_class_from_dynamic_module(reference, config.name_or_path)
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for name in (*autos, "AutoModel"):
        if type(config) in (classes := getattr(transformers, name)._model_mapping):
            return classes[type(config)]
    raise InputError(f"transformers has no model for {type(config).__name__}; give a model_class")


def _float_tensors(checkpoint: Checkpoint, layers: Sequence[str]) -> dict[str, torch.Tensor]:
    """Views of the files. The reader refuses a tensor of a quantised layer that it does not use."""
    tensors, by_file = checkpoint.tensors, defaultdict(list)
    taken = {key for it in layers for key in tensors.starting_with(names.tensor_prefix(it))}
    for key in tensors.names:
        if key not in taken:
            tensors.check_whole(key, may_be_zeros=len(tensors.header(key).shape) < 2)
            by_file[tensors.header(key).path].append(key)
    state: dict[str, torch.Tensor] = {}
    for path, keys in by_file.items():
        with safe_open(path, "pt") as file:
            state |= {key: file.get_tensor(key) for key in keys}
    return state


class _Built(NamedTuple):
    names: Sequence[str]
    layer: torch.nn.Module


def _install_layers(model: Any, plan: _Plan, input_format: str | None) -> None:
    checkpoint, vacated = plan.checkpoint, {it: model.get_submodule(it) for it in plan.origins}
    devices = {name: module.room.device for name, module in vacated.items()}
    for name, module in vacated.items():
        if devices[name].type == "meta" or getattr(vars(module).get("_hf_hook"), "offload", False):
            raise InputError(f"device_map offloads {name}, which a quantised layer cannot be")
        del module.room

    def build(group: list[str]) -> list[_Built]:
        first, channels = vacated[group[0]], plan.origins[group[0]].channels
        stored = [it for name in group for it in plan.origins[name].layers]
        options: Any = {"input_format": input_format, "device": devices[group[0]]}
        if not modules.is_linear(first):
            return [_Built(group, _experts(checkpoint, stored[0], first, options))]
        if len(group) > 1 and not (len({*map(devices.get, group)}) == 1 and can_fuse(stored)):
            return [it for name in group for it in build([name])]
        layer = QuantizedLinear.from_checkpoint(checkpoint, stored, **options)
        for name in group:
            with naming(*(own := plan.origins[name].layers)):
                k, n = modules.matrix_of(vacated[name]).shape
                check_linear(checkpoint, own, channels, (n, k), vacated[name].bias is not None)
        return [_Built(group, with_channels(layer, channels))]

    def can_fuse(stored: list[str]) -> bool:
        """Parts may differ in format, activations or activation order."""
        with suppress(InputError):
            plan_linear(checkpoint, stored, [1] * len(stored), 1)
            return len({checkpoint.variant(it).input_format for it in stored}) == 1
        return False

    replaceable = {name: it for name, it in vacated.items() if modules.is_replaceable(model, name)}
    whole = {name: it for name, it in replaceable.items() if plan.origins[name].channels is None}
    groups = [*fusion.groups(model, whole), *([it] for it in vacated if it not in whole)]
    with ThreadPoolExecutor(_THREADS) as pool:
        results = tqdm(pool.map(build, groups), "Packing weights", len(groups), disable=None)
        for group, layer in (it for built in results for it in built):
            if group[0] in replaceable:
                fusion.install(model, group, layer)
            else:
                with naming(group[0]):
                    _dequantize_into(vacated[group[0]], layer, devices[group[0]])


def _experts(checkpoint: Checkpoint, prefix: str, module: Any, options: Any) -> QuantizedMoE:
    with naming(prefix):
        activation = modules.activation_of(module)
    if checkpoint.structure.family not in EXPERT_FAMILIES and module.is_concatenated:
        checkpoint.structure.family = "mixtral"  # The module has just shown that it is like it.
    layer = QuantizedMoE.from_checkpoint(checkpoint, prefix, **options)
    found = [layer.num_experts, layer.intermediate_size, layer.hidden_size]
    count, width, hidden = wanted = list(modules.stacks_of(module)[1].shape)
    with naming(prefix):
        if (found[0], found[2]) != (count, hidden) or not 0 <= found[1] - width < 128:  # Padding.
            raise InputError(f"its [E,I,H] is {found}, but config.json makes it {wanted}")
        if module.has_bias and layer.down_bias is None:
            raise InputError("config.json gives its experts biases, which the checkpoint lacks")
    layer._adopt(layer._checked(layer._settings | {"activation": activation}))
    return layer


def _dequantize_into(module: torch.nn.Module, layer: Any, device: torch.device) -> None:
    """For the few layers that are more than a product, or whose parent reads their weight."""
    if not modules.is_linear(module):
        raise InputError("the model reads its experts' weights itself; leave them unquantised")
    weight, dtype = torch.from_numpy(float_weight(layer)), module.weight.dtype
    weight = weight if modules.is_conv1d(module) else weight.T
    for name, it in ("weight", weight), ("bias", float_bias(layer)):
        if it is not None:
            setattr(module, name, torch.nn.Parameter(it.to(device, dtype).contiguous()))
