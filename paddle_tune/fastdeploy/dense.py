"""A w4afp8 method for FastDeploy's linear layers: weights in groups, and x scaled per token."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar

from paddle_tune import ops
from paddle_tune.checkpoint.folder import naming
from paddle_tune.errors import InputError
from paddle_tune.fastdeploy import weights
from paddle_tune.fastdeploy.interface import Interface
from paddle_tune.ops._paddle import Tensor, paddle

_ONLY_16_BIT = "dense w4afp8 layers are quantised while they load, from a 16-bit checkpoint"


class DenseMethod:
    """Comes before FastDeploy's class among the bases of the one that takes its place."""

    fastdeploy: ClassVar[Interface]

    def create_weights(self, layer: Any, **extra_weight_attrs: Any) -> None:
        k, n = self._k, self._n = layer.weight_shape
        weights.check_layer(layer, layer.prefix, (n, k))
        self._is_loaded = False
        if not weights.streams_weights(layer):
            layer.weight = weights.new_parameter(layer, [n // 2, k], "int8")
            return
        self._is_transposed = extra_weight_attrs.get("model_format") == "torch"
        shape = [n, k] if self._is_transposed else [k, n]
        attributes = dict(extra_weight_attrs)
        if self._is_transposed and attributes.get("output_dim") is not None:
            attributes["output_dim"] = not attributes["output_dim"]  # The axis that TP splits.
        # Fused layers load piece by piece along N, and their own loaders mark the pieces.
        attributes["tensor_track"] = self.fastdeploy.tensor_tracker(shape, not self._is_transposed)
        if not hasattr(layer, "weight_loader"):
            attributes["weight_loader"] = _marking(attributes["weight_loader"])
        layer.weight = weights.new_parameter(layer, shape, layer.weight_dtype)
        for name, value in attributes.items():
            setattr(layer.weight, name, value)

    def process_weights_after_loading(self, layer: Any) -> None:
        """The default_v1 loader also calls this for the bias, which may come first."""
        weight = layer.weight
        if self.fastdeploy.weight_fully_copied(weight):
            self.process_loaded_weights(layer, weight.T if self._is_transposed else weight)
            self.fastdeploy.free_tensor(weight)

    def process_loaded_weights(self, layer: Any, weights: Tensor) -> None:
        _quantize(layer, weights, self._n, self._k)
        self._is_loaded = True

    def process_prequanted_weights(
        self, layer: Any, state_dict: Any, is_rearrange: bool = False
    ) -> None:
        raise InputError(
            f'{layer.prefix} is marked as quantised, but {_ONLY_16_BIT}; set "is_quantized": false'
        )

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        if not self._is_loaded:
            raise RuntimeError(f"{layer.prefix}.weight was not loaded whole; {_ONLY_16_BIT}")
        x_fp8, x_scale = ops.quantize_fp8(x)
        out = ops.fp8int4_gemm(
            x_fp8,
            layer.weight,
            layer.weight_scale,
            bias=layer.bias if layer.with_bias else None,
            x_scale=x_scale,
            groupsize=weights.GROUPSIZE,
            out_dtype="float16" if x.dtype == paddle.float16 else "bfloat16",
        )
        return out.astype("float32") if x.dtype == paddle.float32 else out


def _quantize(layer: Any, w: Tensor, n: int, k: int) -> None:
    with naming(layer.prefix):
        weight, scale = weights.quantized(w, n, k)
    weights.store(layer, "weight", weight)
    weights.store(layer, "weight_scale", scale)


def _marking(load: Callable[..., None]) -> Callable[..., None]:
    """For a loader that fills a weight in one go, and leaves no sign of it."""

    @wraps(load)  # Models read a loader's signature.
    def load_and_mark(param: Any, *arguments: Any, **keywords: Any) -> None:
        load(param, *arguments, **keywords)
        param.tensor_track.mark()

    return load_and_mark
