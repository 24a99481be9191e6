"""PyTorch layers over the ops. Their state dicts are those of `paddle_tune.nn`."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch

from paddle_tune.checkpoint.tensors import Array
from paddle_tune.frontend.layers import LinearLayer, MoeLayer, PackedLayer
from paddle_tune.frontend.layers.state import as_dtype
from paddle_tune.torch import ops
from paddle_tune.torch._kernels import DTYPES
from paddle_tune.torch._shared import shared

__all__ = ["W4A8Linear", "W4A8MoE"]

_BITS = {"bfloat16": "uint16", "float8_e4m3fn": "int8"}  # NumPy itself has neither.


class _TorchLayer(PackedLayer, torch.nn.Module):  # type: ignore[misc]
    _library: ClassVar[Any] = torch
    _ops: ClassVar[Any] = ops
    _shared = shared
    _loads_bits = False

    def _register(self, name: str, array: Array | None, *, stored: bool = True) -> None:
        self.register_buffer(name, None if array is None else _tensor(array), persistent=stored)

    @staticmethod
    def _array(tensor: torch.Tensor) -> Array:
        dtype = shared.dtype_of(tensor)
        bits = tensor.detach().view(DTYPES[_BITS.get(dtype, dtype)])
        return np.asarray(bits.to("cpu", copy=True).numpy())

    @staticmethod
    def _is_zero(tensor: torch.Tensor) -> bool:
        return bool(tensor.is_meta or not tensor.any())

    @staticmethod
    def _cast(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
        return tensor.to(DTYPES[dtype])

    def _rotated(self, x: torch.Tensor) -> Any:
        with torch.autocast(x.device.type, enabled=False):  # The sums can overflow float16.
            return super()._rotated(x)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        def move(tensor: torch.Tensor) -> torch.Tensor:
            """Module.to(dtype) would cast the scales and fp8 weights too."""
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        before = self.layout_version
        super()._apply(move, recurse)
        self._follow_new_buffers(before)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._before_load(state_dict, prefix)
        given = {
            name: it for name, it in self._stored_tensors().items() if prefix + name in state_dict
        }
        for name, ours in given.items():
            if isinstance(value := state_dict[prefix + name], np.ndarray):
                state_dict[prefix + name] = _tensor(as_dtype(value, shared.dtype_of(ours)))
        before = self.layout_version
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._follow_new_buffers(before)
        for name in given:
            self._mark_filled(name)

    def _follow_new_buffers(self, old_version: torch.Tensor) -> None:
        """`to_empty` and `assign=True` give no values to buffers that a state dict lacks."""
        if self.layout_version is not old_version:
            with self.layout_version.device:
                self._add_constants()


class W4A8Linear(LinearLayer, _TorchLayer):
    """A linear layer for inference, with int4 or MXFP4 weights and activations cast to fp8.

    Make one with `from_linear`, `from_checkpoint` or `from_state_dict`, or with this constructor
    and then `load_state_dict`. The output has the input's dtype; for float32 it has bfloat16's
    precision. Never slice `weight`: its shape is not its order in memory.
    """

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, groupsize: int = -1, *, method: str = "absmax"
    ) -> "W4A8Linear":
        """A quantised copy of a `torch.nn.Linear`, on the same device."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, not {type(linear).__name__}")
        w = linear.weight.detach().T
        with w.device:
            layer = cls(*w.shape, groupsize=groupsize, bias=linear.bias is not None)
        layer.weight, layer.scale = shared.quantize_with_float16_scales(w, groupsize, method)
        if linear.bias is not None:
            layer.bias.copy_(linear.bias.detach())
        return layer


class W4A8MoE(MoeLayer, _TorchLayer):
    """`ops.moe` as a layer, called with x [T,H], topk_ids [T,k] and topk_weights [T,k].

    Make one with `from_checkpoint` or `from_state_dict`, or with this constructor and then
    `load_state_dict`. It holds the experts from `first_expert` on, and other ids add nothing. The
    output has the input's dtype; for float32 it has bfloat16's precision.
    """


def _tensor(array: Array) -> torch.Tensor:
    """A copy, on the default device."""
    dtype = array.dtype.name
    bits = np.ascontiguousarray(array).view(_BITS.get(dtype, dtype))
    return torch.tensor(bits).view(DTYPES[dtype])
