"""Imports Paddle, registers the custom ops with it, and calls them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from paddle_tune import _core, binding

if TYPE_CHECKING:
    import paddle
else:
    paddle = binding.import_paddle()

__all__ = ["Tensor", "call", "dtype_of", "is_capturing", "paddle", "traced_whole"]

Tensor: TypeAlias = paddle.Tensor
_Function = TypeVar("_Function", bound=Callable[..., Any])
_UNTUNED = "UntunedError: "

paddle.utils.cpp_extension.load_op_meta_info_and_register_op(str(binding.find_library()))
_run_custom_op = paddle._C_ops._run_custom_op


def call(op: str, *arguments: object) -> list[Tensor]:
    """Runs a custom op, or adds it to the program being traced."""
    try:
        outputs: list[Tensor] = _run_custom_op(op, *arguments)
    except RuntimeError as error:
        if str(error).startswith(_UNTUNED):
            raise _core.UntunedError(str(error).removeprefix(_UNTUNED)) from None
        raise
    if not paddle.in_dynamic_mode():
        for output in outputs:  # Else a program with a trainable layer wants our gradient.
            output.stop_gradient = True
    return outputs


def traced_whole(function: _Function) -> _Function:
    """Makes `to_static` call the function on symbolic tensors instead of rewriting its code."""
    paddle.jit.marker.unified(function)
    return function


def dtype_of(tensor: Tensor) -> str:
    """The name of an eager tensor's dtype, as the core spells it."""
    return str(tensor.dtype).removeprefix("paddle.")


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is recording the work on this tensor."""
    return bool(tensor.place.is_gpu_place() and paddle.device.is_current_stream_capturing())
