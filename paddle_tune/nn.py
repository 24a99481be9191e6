"""Paddle layers over the ops."""

import weakref
from functools import partial
from typing import Any, ClassVar

import numpy as np

from paddle_tune import ops
from paddle_tune.checkpoint.tensors import Array
from paddle_tune.frontend.layers import LinearLayer, MoeLayer, PackedLayer
from paddle_tune.frontend.layers.state import Slot, check_stored, checked_array
from paddle_tune.ops._paddle import Tensor, paddle
from paddle_tune.ops._shared import shared

__all__ = ["W4A8Linear", "W4A8MoE"]

_GUARDED = ("layout_version", "settings")
_BITS = {"bfloat16": np.int16, "float8_e4m3fn": np.int8}


class _PaddleLayer(PackedLayer, paddle.nn.Layer):  # type: ignore[misc]
    _library = paddle
    _ops: ClassVar[Any] = ops
    _shared = shared

    def _register(self, name: str, array: Array | None, *, stored: bool = True) -> None:
        self.register_buffer(name, None if array is None else _tensor(array), persistable=stored)
        self._guard()

    @staticmethod
    def _array(tensor: Tensor) -> Array:
        return np.asarray(tensor.numpy())

    @staticmethod
    def _cast(tensor: Tensor, dtype: str) -> Tensor:
        return tensor.astype(dtype)

    def _apply(self, func: Any, device: Any, dtype: Any, *rest: Any, **keywords: Any) -> None:
        # Layer.to(dtype=...) would cast the packed weights too. Only a move applies to this layer.
        if device is not None:
            super()._apply(func, device, None, *rest, **keywords)
            self._guard()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._guard()

    def _guard(self) -> None:
        # A parent's set_state_dict calls no method of a sublayer, only each tensor's set_value.
        for name, tensor in self.named_buffers():
            if name in _GUARDED:
                tensor.set_value = partial(
                    check_stored, name, self._state_version(), self._settings
                )
            elif shared.dtype_of(tensor) in _BITS or name.endswith("zero_points"):
                tensor.set_value = partial(_set_checked, name, weakref.ref(tensor))


class W4A8Linear(LinearLayer, _PaddleLayer):
    """A linear layer for inference, with int4 or MXFP4 weights and activations cast to fp8.

    Make one with `from_linear`, `from_checkpoint` or `from_state_dict`, or with this constructor
    and then `set_state_dict`. The output has the input's dtype; for float32 it has bfloat16's
    precision. Never slice `weight`: its shape is not its order in memory.
    """

    @classmethod
    def from_linear(
        cls, linear: Any, groupsize: int = -1, *, method: str = "absmax"
    ) -> "W4A8Linear":
        """A quantised copy of a `paddle.nn.Linear`, on the same device."""
        if not isinstance(linear, paddle.nn.Linear):
            raise TypeError(f"linear must be a paddle.nn.Linear, not {type(linear).__name__}")
        layer = cls(*linear.weight.shape, groupsize=groupsize, bias=linear.bias is not None)
        w = linear.weight.detach()
        layer.weight, layer.scale = shared.quantize_with_float16_scales(w, groupsize, method)
        if linear.bias is not None:
            layer.bias = linear.bias.detach().astype("float32").clone()
        return layer

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_settings" not in state:  # Release 0.1 pickled it.
            sizes = {name: state[name] for name in ("in_features", "out_features", "groupsize")}
            buffers = state["_buffers"]
            self._settings = self._checked(**sizes, bias=buffers["bias"] is not None)
            for name in *_GUARDED, *self._slots():
                buffers.setdefault(name, None)
        super().__setstate__(state)


class W4A8MoE(MoeLayer, _PaddleLayer):
    """`ops.moe` as a layer, called with x [T,H], topk_ids [T,k] and topk_weights [T,k].

    Make one with `from_checkpoint` or `from_state_dict`, or with this constructor and then
    `set_state_dict`. It holds the experts from `first_expert` on, and other ids add nothing. The
    output has the input's dtype; for float32 it has bfloat16's precision.
    """


def _tensor(array: Array) -> Tensor:
    dtype = array.dtype.name
    if dtype not in _BITS:
        return paddle.to_tensor(array)
    return paddle.to_tensor(array.view(_BITS[dtype])).view(dtype)


def _set_checked(name: str, target: Any, value: Any) -> None:
    """`paddle.load` gives float8 as int8, which Paddle's own set_value refuses."""
    tensor = target()
    slot = Slot(list(tensor.shape), shared.dtype_of(tensor))
    paddle.Tensor.set_value(tensor, _tensor(checked_array(name, np.asarray(value), slot)))
