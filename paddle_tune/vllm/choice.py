"""Gives each of a model's layers our method or vLLM's own, and says which in the log."""

import copy
import logging
from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from paddle_tune import runtime
from paddle_tune.errors import InputError
from paddle_tune.printing import counted, in_any_block
from paddle_tune.vllm import mlps
from paddle_tune.vllm.config import PaddleTuneConfig
from paddle_tune.vllm.experts import PaddleTuneMoEMethod
from paddle_tune.vllm.interface import check_vllm
from paddle_tune.vllm.linear import PaddleTuneLinearMethod
from paddle_tune.vllm.source import NotServed, Source

_logger = logging.getLogger("vllm.paddle_tune")  # So that it follows vLLM's logging settings.


class MethodChooser:
    def __init__(self, config: PaddleTuneConfig) -> None:
        check_vllm()  # A worker on another machine has its own installation and variables.
        vllm_config = get_current_vllm_config()
        self._config, self._source = config, Source(config, vllm_config)
        self._said: set[str] = set()
        self._has_quantized_cache = vllm_config.cache_config.cache_dtype.startswith("fp8")
        self._has_lora = vllm_config.lora_config is not None
        self._native, self._mappers_given = None, 0
        self._why_no_native = "vLLM finds no quantisation settings"
        try:
            self._native = _native_config(config, vllm_config)
        except Exception as error:  # We read checkpoints that vLLM does not, and may not need it.
            self._why_no_native = f"vLLM refuses the checkpoint: {error}"

        if path := self._source.settings.op_configs:
            runtime.load(path)
        entries = counted(runtime.stats()["entries"], "tuned config", "tuned configs")
        self._say(logging.INFO, f"{entries}; the heuristic picks the rest")
        if not self._source.checkpoint.quantization:
            self._say(logging.WARNING, f"nothing replaced: {config.model} is not quantised")

    @property
    def native(self) -> Any:
        """The config that vLLM would use without us, if it has one, told what we were told."""
        if self._native is not None:
            self._native.packed_modules_mapping = self._config.packed_modules_mapping
            for mapper in self._config.mappers[self._mappers_given :]:
                self._native.apply_vllm_mapper(mapper)
            self._mappers_given = len(self._config.mappers)
        return self._native

    def method(self, layer: Any, prefix: str) -> Any:
        kind = in_any_block(prefix)
        try:
            if isinstance(layer, LinearBase):
                names = self._source.stored_parts(prefix)
                if not self._source.is_quantized(names):
                    return UnquantizedLinearMethod()
                ours = PaddleTuneLinearMethod(self._source, layer, names, self._on_loaded)
                mlps.follow(layer)
            elif isinstance(layer, RoutedExperts):
                name, *_ = self._source.stored_parts(prefix)
                if not self._source.is_quantized(self._source.layers_under(name)):
                    return None
                ours = PaddleTuneMoEMethod(self._source, layer, name)
            elif isinstance(layer, VocabParallelEmbedding):
                if not self._source.is_quantized(self._source.stored_parts(prefix)):
                    return None
                raise NotServed("paddle_tune runs no embedding or head")
            else:
                return self._attention_method(layer, prefix)
        except NotServed as reason:
            return self._native_method(layer, prefix, kind, str(reason))
        self._say(logging.INFO, f"serves {kind}: {ours.format}")
        return ours

    def _on_loaded(self, layer: Any) -> None:
        if (module := mlps.completed_mlp(layer)) is None:
            return
        kind = in_any_block(layer.prefix.rpartition(".")[0])
        try:
            if self._has_lora or not self._source.settings.fuse_mlps:
                raise NotServed("LoRA is on" if self._has_lora else "fuse_mlps is false")
            mlps.fuse_mlp(module, str(layer.params_dtype).removeprefix("torch."))
        except NotServed as reason:
            self._say(logging.INFO, f"runs {kind} as separate layers: {reason}")
        else:
            self._say(logging.INFO, f"runs {kind} as one op")

    def _attention_method(self, layer: Any, prefix: str) -> Any:
        if self.native is not None:
            return self.native.get_quant_method(layer, prefix)
        names = self._source.checkpoint.tensors.names if self._has_quantized_cache else ()
        if any(it.endswith(("k_scale", "kv_scale")) for it in names):
            raise InputError(
                f"the KV cache's stored scales would be lost, as {self._why_no_native}; "
                "use --kv-cache-dtype bfloat16"
            )
        return None

    def _native_method(self, layer: Any, prefix: str, kind: str, reason: str) -> Any:
        if self.native is None:
            if self._source.may_be_quantized(prefix):
                raise InputError(
                    f"paddle_tune cannot run {prefix}: {reason}. And {self._why_no_native}"
                )
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        layer.quant_config = self.native  # The layer's own loader asks for its name.
        try:
            method = self.native.get_quant_method(layer, prefix)
        except Exception:
            self._say(logging.ERROR, f"cannot run {kind}: {reason}. Nor can vLLM:")
            raise
        if method is not None and not (name := type(method).__name__).startswith("Unquantized"):
            self._say(logging.WARNING, f"nothing replaced in {kind}, which {name} runs: {reason}")
        return method

    def _say(self, level: int, line: str) -> None:
        if (key := in_any_block(line)) not in self._said:
            self._said.add(key)
            _logger.log(level, "paddle_tune: %s", line)


def _native_config(config: PaddleTuneConfig, vllm_config: Any) -> Any:
    draft = getattr(vllm_config.speculative_config, "draft_model_config", None)
    models = vllm_config.model_config, draft
    model = copy.deepcopy(next(it for it in models if it and it.model == config.model))
    model.quantization = None
    model._verify_quantization()  # It chooses the method that vLLM takes without the flag.
    return VllmConfig.get_quantization_config(model, vllm_config.load_config)
