"""How a linear layer's 16-bit weight arrives from either of FastDeploy's loaders, and its call."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from paddle_tune import ops
from paddle_tune.checkpoint.folder import naming
from paddle_tune.errors import InputError
from paddle_tune.fastdeploy import mlps
from paddle_tune.fastdeploy.method import (
    Method,
    floats,
    new_parameter,
    store_weight,
    streams_weights,
)
from paddle_tune.ops._paddle import Tensor
from paddle_tune.ops._private import builder_of
from paddle_tune.weights import QuantizedWeight


class DenseMethod(Method):
    _weight: QuantizedWeight | None

    def _quantize(self, layer: Any, w: Tensor) -> QuantizedWeight:
        raise NotImplementedError

    def create_weights(self, layer: Any, **extra_weight_attrs: Any) -> None:
        self._parent = builder_of(layer)
        super().create_weights(layer, **extra_weight_attrs)

    def _create_weights(self, layer: Any, attributes: dict[str, Any]) -> None:
        self._weight, (k, n) = None, layer.weight_shape
        if not streams_weights(layer):
            layer.weight = new_parameter(layer, [1], "int8")  # Layers set attributes on it.
            return
        self._is_transposed = attributes.get("model_format") == "torch"
        shape = [n, k] if self._is_transposed else [k, n]
        if self._is_transposed and attributes.get("output_dim") is not None:
            attributes["output_dim"] = not attributes["output_dim"]  # The axis that TP splits.
        # Fused layers load piece by piece along N, and their own loaders mark the pieces.
        attributes["tensor_track"] = self.fastdeploy.tensor_tracker(shape, not self._is_transposed)
        if not hasattr(layer, "weight_loader"):
            attributes["weight_loader"] = _marking(attributes["weight_loader"])
        layer.weight = new_parameter(layer, shape, layer.weight_dtype)
        for name, value in attributes.items():
            setattr(layer.weight, name, value)

    def process_weights_after_loading(self, layer: Any) -> None:
        """The default_v1 loader may also call this for the bias, which may come first."""
        weight = layer.weight
        if self.fastdeploy.weight_fully_copied(weight):
            self.process_loaded_weights(layer, weight.T if self._is_transposed else weight)
            self.fastdeploy.free_tensor(weight)

    def process_loaded_weights(self, layer: Any, weight: Tensor) -> None:
        with naming(layer.prefix):
            quantized = self._quantize(layer, floats(weight, *layer.weight_shape))
        self._store(layer, quantized)

    def _store(self, layer: Any, weight: QuantizedWeight) -> None:
        is_first_load = self._weight is None
        self._weight = store_weight(layer, "weight", weight)
        if is_first_load and self._parent:
            mlps.fuse_once_loaded(self._parent(), layer, DenseMethod.apply)

    def process_prequanted_weights(
        self, layer: Any, state_dict: Any, is_rearrange: bool = False
    ) -> None:
        raise InputError(
            f"{layer.prefix} is marked as quantised, but FastDeploy stores no such layers: they "
            'are quantised while they load, from a 16-bit checkpoint; set "is_quantized": false'
        )

    def apply(self, layer: Any, x: Tensor | tuple[Any, Tensor]) -> Tensor:
        """In a fused MLP, down gets the gate_up layer and that layer's input."""
        if self._weight is None:
            raise RuntimeError(f"{layer.prefix}.weight was not loaded whole; check the checkpoint")
        if not isinstance(x, tuple):
            return ops.gemm(x, self._weight, bias=_bias(layer))
        gate_up, x = x
        weights = gate_up.quant_method._weight, self._weight
        return ops.mlp(x, *weights, gate_up_bias=_bias(gate_up), down_bias=_bias(layer))


def _bias(layer: Any) -> Tensor | None:
    """Where FastDeploy has add_bias, a layer may leave its bias until after the all-reduce."""
    adds = layer.add_bias if hasattr(layer, "add_bias") else layer.with_bias
    return layer.bias if adds else None


def _marking(load: Callable[..., None]) -> Callable[..., None]:
    """For a loader that fills a weight in one go, and leaves no sign of it."""

    @wraps(load)  # Models read a loader's signature.
    def load_and_mark(param: Any, *arguments: Any, **keywords: Any) -> None:
        load(param, *arguments, **keywords)
        param.tensor_track.mark()

    return load_and_mark
