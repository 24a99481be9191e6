"""Paddle layers over the ops."""

import inspect
import weakref
from functools import partial
from typing import Any, ClassVar

import numpy as np

from paddle_tune import ops
from paddle_tune.checkpoint.tensors import Array
from paddle_tune.frontend.layers import LinearLayer, MoeLayer, PackedLayer
from paddle_tune.frontend.layers.state import MARKS, Slot, check_stored, checked_array
from paddle_tune.ops._paddle import Tensor, paddle
from paddle_tune.ops._shared import shared

__all__ = ["W4A8Linear", "W4A8MoE"]

_BITS = {"bfloat16": np.int16, "float8_e4m3fn": np.int8}


class _PaddleLayer(PackedLayer, paddle.nn.Layer):  # type: ignore[misc]
    _library = paddle
    _ops: ClassVar[Any] = ops
    _shared = shared
    _loads_bits = True

    def _register(self, name: str, array: Array | None, *, stored: bool = True) -> None:
        self.register_buffer(name, None if array is None else _tensor(array), persistable=stored)
        self._guard()

    @staticmethod
    def _array(tensor: Tensor) -> Array:
        return np.asarray(tensor.numpy())

    @staticmethod
    def _is_zero(tensor: Tensor) -> bool:
        return not tensor.astype("bool").any()

    @staticmethod
    def _cast(tensor: Tensor, dtype: str) -> Tensor:
        return tensor.astype(dtype)

    def _apply(self, func: Any, device: Any, dtype: Any, *rest: Any, **keywords: Any) -> None:
        # Layer.to(dtype=...) would cast the packed weights too. Only a move applies to this layer.
        if device is not None:
            super()._apply(func, device, None, *rest, **keywords)
            self._guard()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_blank": [], "_awaited": []} | state)
        self._guard()

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        *rest: Any,
        **keywords: Any,
    ) -> Any:
        prefix = structured_name_prefix
        if paddle.in_dynamic_mode() and (loading := _arguments_of_running_load()):
            state = loading["state_dict"]
            if not loading["use_structured_name"]:
                own = self._stored_tensors().items()
                state = {prefix + name: state.get(tensor.name) for name, tensor in own}
            self._before_load(state, prefix)
            self._guard()  # A tensor that was assigned has no guard yet.
        return super()._state_dict_impl(destination, include_sublayers, prefix, *rest, **keywords)

    def _guard(self) -> None:
        for name, tensor in self._buffers.items():
            if tensor is not None:
                tensor.set_value = partial(_set_value, weakref.ref(self), name, weakref.ref(tensor))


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
            for name in *MARKS, *self._slots():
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


def _arguments_of_running_load() -> dict[str, Any] | None:
    """Those of the `set_state_dict` that is listing the calling layer's tensors, if one is.

    Paddle has no hook for loading. A parent lists its sublayers' tensors, skips those that do not
    fit, and shows the state dict to none of them, so only its frame tells what was skipped.
    """
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame and frame.f_code.co_name == "_state_dict_impl":
        frame = frame.f_back
    is_load = frame and frame.f_code is inspect.unwrap(paddle.nn.Layer.set_state_dict).__code__
    return dict(frame.f_locals) if frame and is_load else None


def _set_value(owner: Any, name: str, target: Any, value: Any) -> None:
    layer, tensor = owner(), target()
    dtype = shared.dtype_of(tensor)
    if layer is not None and name in MARKS:
        check_stored(name, layer._state_version(), layer._settings, value)
    elif dtype in _BITS or name.endswith("zero_points"):
        # paddle.load gives float8 as int8, which Paddle's own set_value refuses.
        array = checked_array(name, np.asarray(value), Slot(list(tensor.shape), dtype))
        paddle.Tensor.set_value(tensor, _tensor(array))
    else:
        paddle.Tensor.set_value(tensor, value)
    if layer is not None:
        layer._mark_filled(name)
