"""vLLM's linear layers, on QuantizedLinear."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearMethodBase,
    QKVParallelLinear,
    RowParallelLinear,
)

from paddle_tune.checkpoint.linear import plan_linear
from paddle_tune.errors import InputError
from paddle_tune.torch.nn import QuantizedLinear
from paddle_tune.vllm.interface import WITHOUT_US
from paddle_tune.vllm.source import NotServed, Source, add_sinks, or_not_served, refuse_new_weights

# Under other names, a model's loader may reorder the projections that one stored matrix holds.
_STORED_IN_ORDER = ("qkv_proj", "gate_up_proj")
_SAMPLES = 64


class PaddleTuneLinearMethod(LinearMethodBase):  # type: ignore[misc]
    """Reads this rank's share from the files, and only compares what vLLM's loader offers."""

    def __init__(
        self, source: Source, layer: Any, names: list[str], on_loaded: Callable[[Any], None]
    ) -> None:
        self._source, self._names, self._on_loaded = source, names, on_loaded
        self._offered: set[str] = set()
        checkpoint, sizes = source.checkpoint, list(layer.output_partition_sizes)
        is_stored_fused = len(names) == 1 < len(sizes)
        if (is_stored_fused and not names[0].endswith(_STORED_IN_ORDER)) or (
            checkpoint.structure.family == "llama4" and isinstance(layer, QKVParallelLinear)
        ):
            raise NotServed("vLLM may reorder its channels as it loads them")

        splits_n = isinstance(layer, ColumnParallelLinear)
        is_split = splits_n or isinstance(layer, RowParallelLinear)
        tp, rank = (layer.tp_size, layer.tp_rank) if is_split else (1, 0)
        n_ways, k_ways = [tp if splits_n else 1] * len(names), 1 if splits_n else tp
        if splits_n and len(names) == len(sizes):  # Ranks that outnumber the heads share them.
            stored = (checkpoint.matrix(it).n for it in names)
            n_ways = [max(n // size, 1) for n, size in zip(stored, sizes, strict=True)]
        if any(tp % it for it in n_ways):
            raise NotServed(f"its stored sizes do not divide into vLLM's shares, {sizes}")
        if len(names) == len(sizes) == 1:
            checkpoint = source.cut_as_one(names[0])
        self._checkpoint = checkpoint
        with or_not_served():
            share = plan_linear(checkpoint, names, n_ways, k_ways).share
        ours = [it.share for it in share.rows]
        is_same_n = ours == sizes or (max(n_ways) == 1 and sum(ours) == sum(sizes))
        if not is_same_n or share.columns.share * k_ways != layer.input_size:
            raise NotServed(
                f"vLLM has N={sizes} on a rank and K={layer.input_size}, but the checkpoint gives "
                f"N={ours} and K={share.columns.share * k_ways}"
            )
        self.format = source.format_of(share.variant, [(share.n, share.columns.width)], "dense")
        self._share: dict[str, Any] = {"tp": tp, "rank": rank, "split": "n" if splits_n else "k"}
        self._share["replicas"] = [tp // it for it in n_ways] if splits_n else None

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        tensors = self._checkpoint.tensors
        stored: dict[str, list[str]] = {}  # By the parameter's name.
        for name in self._names:
            for tensor in tensors.starting_with(f"{name}."):
                for parameter in self._source.parameter_names(tensor):
                    stored.setdefault(parameter, []).append(tensor)

        def offer(sink: Any, value: torch.Tensor, shard: Any = None, **named: Any) -> None:
            refuse_new_weights(layer)
            shard = named.get("shard_id", named.get("loaded_shard_id", shard))
            part = self._part(layer, shard)
            found = {
                it
                for it in stored[sink.stands_for]
                if it.startswith(part) and _looks_same(value, self._source.offered(it))
            }
            if not found:
                raise self._changed_by_vllm(f"the {sink.stands_for} of {layer.prefix}")
            self._offered |= found

        add_sinks(layer, stored.keys() - {"bias"}, offer)
        self._read = self._source.reader(
            QuantizedLinear, self._checkpoint, self._names, self._share
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        refuse_new_weights(layer)
        for name in self._names:
            if self._checkpoint.layers[name] not in self._offered:
                raise self._changed_by_vllm(name)
        ours = self._read()
        # The values are vLLM's, since its model may have changed them. Ours tells which rank adds.
        is_added = layer.bias is not None and ours.bias is not None and not layer.skip_bias_add
        ours.bias = (
            layer.bias.detach().float() if is_added and ours.output_columns is None else None
        )
        layer.paddle_tune = ours
        self._on_loaded(layer)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        """Where our layer has a bias, it is the one that vLLM passes, added before rounding."""
        ours = layer.paddle_tune
        if bias is None and ours.bias is not None:
            raise InputError(f"vLLM calls {layer.prefix} without its bias; {WITHOUT_US}")
        out = ours(x)
        return out + bias if bias is not None and ours.bias is None else out

    def _part(self, layer: Any, shard: Any) -> str:
        """The start of the stored names that vLLM may load into this shard."""
        index = {"q": 0, "k": 1, "v": 2}.get(shard, shard)
        is_one_each = isinstance(index, int) and len(self._names) == len(
            layer.output_partition_sizes
        )
        return f"{self._names[index]}." if is_one_each else ""

    def _changed_by_vllm(self, what: str) -> InputError:
        return InputError(
            f"vLLM does not load {what} as {self._checkpoint.folder} stores it, "
            f"so paddle_tune would compute another model; {WITHOUT_US}"
        )


def _looks_same(tensor: torch.Tensor, array: Any) -> bool:
    """A sample shows a permutation or a rescaling, and leaves the rest of the file unread."""
    if tuple(tensor.shape) != array.shape:
        return False
    places = _places(array.size)
    elements = tensor.reshape(-1).view(torch.uint8)
    if elements.is_cpu:  # NumPy indexes several times as fast.
        sample = elements.numpy().reshape(array.size, -1).take(places, axis=0)
    else:
        on_device = torch.from_numpy(places).to(tensor.device)
        sample = elements.view(array.size, -1)[on_device].cpu().numpy()
    return bool(sample.tobytes() == array.reshape(-1)[places].tobytes())


@cache
def _places(size: int) -> Any:
    return np.random.default_rng(0).integers(size, size=_SAMPLES)
