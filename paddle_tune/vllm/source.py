"""A worker's checkpoint, under the names that vLLM gives its layers, and the card that runs it."""

import copy
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from paddle_tune import _core
from paddle_tune.checkpoint import Checkpoint, Variant
from paddle_tune.checkpoint.folder import naming
from paddle_tune.checkpoint.section import Section
from paddle_tune.checkpoint.structure import Structure
from paddle_tune.errors import InputError
from paddle_tune.vllm.config import PaddleTuneConfig
from paddle_tune.vllm.interface import WITHOUT_US
from paddle_tune.vllm.read_ahead import ReadAhead
from paddle_tune.vllm.settings import Settings
from paddle_tune.weights import Format
from paddle_tune.weights.storage import Array

_LOAD_FORMATS = ("auto", "hf", "safetensors")
_KEPT_OFFERS = 8  # More than the tensors of a layer.


class NotServed(Exception):
    """Why a layer is left to vLLM. A damaged one raises InputError instead."""


@contextmanager
def or_not_served() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise NotServed(str(error)) from None


class Source:
    def __init__(self, config: PaddleTuneConfig, vllm_config: Any) -> None:
        self.settings = Settings.of(vllm_config.additional_config)
        self.device = torch.device(vllm_config.device_config.device)
        self.card = _card(self.device)
        if reason := _core.why_unsupported(_core.gemm_op("int4_16bit", 128), 128, 128, self.card):
            raise InputError(f"paddle_tune cannot use this card: {reason}; {WITHOUT_US}")
        self.checkpoint = Checkpoint(_folder(config, vllm_config.load_config))
        self._config, self._read_ahead = config, ReadAhead()
        self._layer_of = {tensor: name for name, tensor in self.checkpoint.layers.items()}
        self._stored_names: dict[str, str] = {}
        self._mapper_count = -1
        self._last_offered: deque[Array] = deque(maxlen=_KEPT_OFFERS)
        tensors = self.checkpoint.tensors
        for name in tensors.names:  # The reader checks only what it reads.
            if name.endswith(".weight") and len(tensors.header(name).shape) == 2:
                tensors.check_whole(name, may_be_zeros=False)

    def reader(self, layer_type: Any, *given: Any) -> Callable[[], Any]:
        """A function that gives the layer. Only its caller's thread allocates on the device."""
        options = self.settings.input_format, self.settings.round_small_groups, self.device
        read = self._read_ahead.add(partial(layer_type._reading, *given, *options))

        def layer() -> Any:
            self._last_offered.clear()
            return read()

        return layer

    def offered(self, tensor: str) -> Array:
        """The last few are kept, or their file would be mapped and unmapped for each."""
        self._last_offered.append(array := self.checkpoint.tensors.array(tensor))
        return array

    def parameter_names(self, tensor: str) -> set[str]:
        """What vLLM may call a stored tensor. Only some models let the config rename it too."""
        names = [_renamed(tensor, self._config.mappers)]
        if hasattr(QuantizationConfig, "get_checkpoint_weight_mapper"):
            names.append(_renamed(names[0], [self._config.get_checkpoint_weight_mapper()]))
        return {it.rpartition(".")[2] for it in names}

    def cut_as_one(self, name: str) -> Checkpoint:
        """The checkpoint, with this layer cut into consecutive runs of N, whatever it holds."""
        checkpoint = copy.copy(self.checkpoint)
        stated = Section({"fused": {name: [1]}}, "vLLM")
        checkpoint.structure = Structure(checkpoint.config, stated)
        return checkpoint

    def stored_name(self, prefix: str) -> str | None:
        """Of the linear layer or the experts that vLLM calls so."""
        if self._mapper_count != len(self._config.mappers):  # Each part of a model may add one.
            self._mapper_count = len(self._config.mappers)
            owners = {"".join(it.partition(".experts.")[:2]) for it in self.checkpoint.layers}
            self._stored_names = {
                _renamed(f"{name}.weight", self._config.mappers).removesuffix(".weight"): name
                for name in (it.removesuffix(".") for it in sorted(owners))
            }
        return self._stored_names.get(prefix)

    def stored_parts(self, prefix: str) -> list[str]:
        """The stored layers that vLLM fuses into this one."""
        if whole := self.stored_name(prefix):
            return [whole]
        owner, dot, fused = prefix.rpartition(".")
        parts = self._config.packed_modules_mapping.get(fused, [])
        names = [name for it in parts if (name := self.stored_name(owner + dot + it))]
        if not names or len(names) != len(parts):
            raise NotServed("the checkpoint has it under a name that paddle_tune cannot derive")
        return names

    def layers_under(self, name: str) -> list[str]:
        """The stored layer of this name, or else its experts' projections."""
        if name in self.checkpoint.layers:
            return [name]
        tensors = self.checkpoint.tensors.starting_with(f"{name}.")
        return [self._layer_of[it] for it in tensors if it in self._layer_of]

    def may_be_quantized(self, prefix: str) -> bool:
        """False also for a layer that we cannot find, whose packed tensors vLLM then refuses."""
        try:
            layers = [it for name in self.stored_parts(prefix) for it in self.layers_under(name)]
        except NotServed:
            return False
        return any(map(self.checkpoint.is_quantized, layers))

    def is_quantized(self, layers: list[str]) -> bool:
        """Raises unless these stored layers are all plain floats, or all readable."""
        checkpoint = self.checkpoint
        for name in layers:
            if problem := checkpoint.quantization.scheme(name).problem:
                raise NotServed(problem)
        if len(kinds := set(map(checkpoint.is_quantized, layers))) > 1:
            raise NotServed("only some of its parts are quantised")
        if is_quantized := True in kinds:
            for name in layers:
                with naming(name):
                    checkpoint.matrix(name)
        return is_quantized

    def format_of(self, variant: Variant, shapes: Iterable[tuple[int, int]], layout: str) -> Format:
        """Raises unless this card has kernels for GEMMs of these (N, K)."""
        asked = self.settings.input_format
        format = Format.of(
            variant.format, asked or variant.input_format, variant.groupsize, variant.zero_points
        )
        op = _core.gemm_op(format.packing, format.groupsize, format.zero_points, layout)
        for n, k in shapes:
            if reason := _core.why_unsupported(op, n, k, self.card):
                if asked:  # vLLM's kernel would not run in the arithmetic that was asked for.
                    raise InputError(f"{reason}; take input_format out of additional_config")
                raise NotServed(reason)
        return format


def add_sinks(layer: torch.nn.Module, names: Iterable[str], offer: Callable[..., Any]) -> None:
    """Gives vLLM's loader an empty parameter for each tensor that we read ourselves."""
    for name in names:
        sink = torch.nn.Parameter(torch.empty(0), requires_grad=False)
        sink.weight_loader, sink.stands_for = offer, name
        layer.register_parameter(name, sink)


def refuse_new_weights(layer: torch.nn.Module) -> None:
    if hasattr(layer, "paddle_tune"):
        raise InputError(
            f"paddle_tune's layers cannot take new weights; restart the server, or {WITHOUT_US}"
        )


def _renamed(tensor: str, mappers: list[Any]) -> str:
    for mapper in mappers:
        (tensor,) = mapper.apply_list([tensor]) or [tensor]
    return tensor


def _card(device: torch.device) -> int:
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"paddle_tune has no kernels for {device.type} devices; {WITHOUT_US}")
    card = int(torch.cuda.current_device()) if device.type == "cuda" else -1
    if card >= 0 and not _core.gpu_count():
        raise InputError(f"paddle_tune sees no GPU: {_core.why_no_gpu()}")
    return card


def _folder(config: PaddleTuneConfig, load_config: Any) -> str:
    if load_config.load_format not in _LOAD_FORMATS:
        raise InputError(
            f"paddle_tune reads the safetensors files itself, so it cannot take --load-format "
            f"{load_config.load_format}; use {', '.join(_LOAD_FORMATS)}, or {WITHOUT_US}"
        )
    if os.path.isdir(config.model):
        return config.model
    from huggingface_hub import constants, snapshot_download
    from vllm.model_executor.model_loader.weight_utils import get_lock

    with get_lock(config.model, load_config.download_dir):
        folder = snapshot_download(
            config.model,
            revision=config.revision,
            cache_dir=load_config.download_dir,
            allow_patterns=["*.json", "*.safetensors"],
            ignore_patterns=load_config.ignore_patterns,
            local_files_only=constants.HF_HUB_OFFLINE,
        )
    return str(folder)
