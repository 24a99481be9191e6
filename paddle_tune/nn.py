"""Paddle layers over the ops."""

from collections.abc import Mapping
from typing import Any

from paddle_tune.frontend.layers import LinearLayer, LoadingLayer, MoeLayer
from paddle_tune.frontend.layers.linear import Fp8LinearLayer
from paddle_tune.frontend.models import Skip
from paddle_tune.ops._paddle import Tensor, paddle
from paddle_tune.ops._private import HookedLayer, has_forward_hooks
from paddle_tune.ops._shared import shared
from paddle_tune.store.files import StrPath
from paddle_tune.weights import Format

__all__ = [
    "QuantizedLinear",
    "QuantizedMoE",
    "W4A8Linear",
    "W4A8MoE",
    "from_pretrained",
    "quantize_model",
]

# They branch on no tensor's value, so `to_static` need not rewrite them.
paddle.jit.not_to_static(LinearLayer.forward)
paddle.jit.not_to_static(MoeLayer.forward)


class _PaddleLayer(LoadingLayer, HookedLayer):
    _library = paddle
    _shared = shared

    @staticmethod
    def _cast(tensor: Tensor, dtype: str) -> Tensor:
        return tensor.astype(dtype)

    @staticmethod
    def _take(tensor: Tensor, columns: Tensor) -> Tensor:
        if columns.ndim == 2:
            return paddle.index_sample(tensor, columns)
        if tensor.dtype == paddle.float16:  # CPU Paddle cannot index it.
            return paddle.index_select(tensor.astype("float32"), columns, axis=-1).astype("float16")
        return paddle.index_select(tensor, columns, axis=-1)

    @staticmethod
    def _shaped_like(tensor: Tensor, other: Tensor) -> Tensor:
        return tensor.reshape(other.shape if paddle.in_dynamic_mode() else paddle.shape(other))

    def _load(self, state_dict: Mapping[str, Any], prefix: str) -> set[str]:
        tensors = self._begin_load(state_dict, prefix)
        for name, tensor in tensors.items():
            if (ours := getattr(self, name)) is not tensor:
                ours.set_value(shared.storage.moved(tensor.contiguous(), ours.place))
        return set(tensors)


class QuantizedLinear(LinearLayer, _PaddleLayer):
    """A linear layer for inference, with weights in any of our formats.

    Make one with `from_linear`, `from_checkpoint`, `from_weight` or `from_state_dict`, or with this
    constructor and then `set_state_dict`. The output has the input's dtype.
    """

    @staticmethod
    def _matrix_of(linear: Any) -> Tensor:
        if not isinstance(linear, paddle.nn.Linear):
            raise TypeError(f"linear must be a paddle.nn.Linear, not {type(linear).__name__}")
        return linear.weight.detach()

    _has_forward_hooks = staticmethod(has_forward_hooks)


class QuantizedMoE(MoeLayer, _PaddleLayer):
    """`ops.moe` as a layer, called with x [...,H], topk_ids [...,k] and topk_weights [...,k].

    Make one with `from_checkpoint`, `from_weights` or `from_state_dict`, or with this constructor
    and then `set_state_dict`. It holds the experts from `first_expert` on, and other ids add
    nothing. The output has the input's dtype.
    """


class W4A8Linear(Fp8LinearLayer, QuantizedLinear):
    """`QuantizedLinear` with fp8 activations."""


class W4A8MoE(QuantizedMoE):
    """`QuantizedMoE` with fp8 activations."""

    _ONLY_FP8 = True


def from_pretrained(
    folder: StrPath, *, input_format: str | None = None, model_class: Any = None, **options: Any
) -> Any:
    """PaddleFormers' own model for a quantised checkpoint, with our layers in it.

    `folder` may be a name on the Hugging Face hub. The activations are the checkpoint's own, unless
    `input_format` names others. `options`, such as `dtype`, are fields of the model's config.
    """
    from paddle_tune.paddleformers import loading

    return loading.from_pretrained(folder, input_format, model_class, options)


def quantize_model(
    model: paddle.nn.Layer,
    weight_format: str = "int4",
    *,
    groupsize: int | None = None,
    input_format: str | None = None,
    method: str = "mse",
    skip: Skip = None,
) -> Any:
    """The same model, with its linear layers and experts quantised as `ops.quantize` does it.

    The head and the routers are left alone, and so are the layers that `skip` names.
    """
    from paddle_tune.paddleformers import quantizing

    format = Format.of(weight_format, input_format, groupsize)
    return quantizing.quantize_model(model, format, method, skip)
