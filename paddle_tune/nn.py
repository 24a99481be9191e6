"""Paddle layers over the ops."""

from typing import Any

import numpy as np

from paddle_tune import _core, ops
from paddle_tune.ops._framework import checked
from paddle_tune.ops._paddle import Tensor, paddle
from paddle_tune.ops._shared import shared

__all__ = ["W4A8Linear"]


class W4A8Linear(paddle.nn.Layer):  # type: ignore[misc]
    """A linear layer for inference, with int4 weights and activations cast to fp8 per token.

    Make one with `from_linear`, or with this constructor and then `set_state_dict`. The output
    has the input's dtype; for float32 it has bfloat16's precision.
    """

    def __init__(
        self, in_features: int, out_features: int, *, groupsize: int = -1, bias: bool = True
    ) -> None:
        super().__init__()
        k = self.in_features = checked.integer("in_features", in_features)
        n = self.out_features = checked.integer("out_features", out_features)
        self.groupsize = checked.integer("groupsize", groupsize)
        if reason := _core.why_unsupported(_core.fp8int4_op(groupsize), n, k):
            raise ValueError(f"no W4A8Linear goes from {k} to {n} features: {reason}")
        # The version comes first, so that a layer refuses a state dict before it loads any of it.
        self.register_buffer("layout_version", paddle.to_tensor([_core.LAYOUT_VERSION], "int32"))
        self._guard_layout_version()
        self.register_buffer("weight", paddle.to_tensor(np.zeros((n // 2, k), np.int8)))
        scale_shape = [-(-k // groupsize), n] if groupsize > 0 else [n]
        self.register_buffer("scale", paddle.zeros(scale_shape, "float16"))
        self.register_buffer("bias", paddle.zeros([n], "float32") if bias else None)

    @classmethod
    def from_linear(cls, linear: Any, groupsize: int = -1) -> "W4A8Linear":
        """A quantised copy of a `paddle.nn.Linear`, on the same device."""
        if not isinstance(linear, paddle.nn.Linear):
            raise TypeError(f"linear must be a paddle.nn.Linear, not {type(linear).__name__}")
        layer = cls(*linear.weight.shape, groupsize=groupsize, bias=linear.bias is not None)
        w = linear.weight.detach()
        layer.weight, layer.scale = shared.quantize_with_float16_scales(w, groupsize)
        if linear.bias is not None:
            layer.bias = linear.bias.detach().astype("float32").clone()
        return layer

    def forward(self, x: Tensor) -> Tensor:
        x_fp8, x_scale = ops.quantize_fp8(x)
        out = ops.fp8int4_gemm(
            x_fp8,
            self.weight,
            self.scale,
            bias=self.bias,
            x_scale=x_scale,
            groupsize=self.groupsize,
            out_dtype="float16" if x.dtype == paddle.float16 else "bfloat16",
        )
        return out.astype("float32") if x.dtype == paddle.float32 else out

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"groupsize={self.groupsize}, bias={self.bias is not None}"
        )

    def _apply(self, func: Any, device: Any, dtype: Any, *rest: Any, **keywords: Any) -> None:
        # Layer.to(dtype=...) would cast the packed weights too. Only a move applies to this layer.
        if device is not None:
            super()._apply(func, device, None, *rest, **keywords)
            self._guard_layout_version()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._guard_layout_version()

    def _guard_layout_version(self) -> None:
        # A parent's set_state_dict calls no method of a sublayer, only each tensor's set_value.
        self.layout_version.set_value = _refuse_other_layout


def _refuse_other_layout(stored: Any) -> None:
    version = int(np.asarray(stored).item())
    if version != _core.LAYOUT_VERSION:
        raise ValueError(
            f"the state dict's weights are packed in layout {version}, and this paddle_tune reads "
            f"layout {_core.LAYOUT_VERSION}; upgrade it, or convert the original model again"
        )
