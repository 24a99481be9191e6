"""Imports Paddle, registers the custom ops with it, and calls them."""

import ctypes
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from paddle_tune import _core, binding

if TYPE_CHECKING:
    import paddle
else:
    paddle = binding.import_paddle()

__all__ = ["PREFIX", "WRITTEN", "Tensor", "is_capturing", "paddle", "run", "traced_whole"]

Tensor: TypeAlias = paddle.Tensor
_Function = TypeVar("_Function", bound=Callable[..., Any])
_UNTUNED = "UntunedError: "
PREFIX = "paddle_tune_"
# For each op, the names of the tensors that it writes to, by their position.
WRITTEN = {
    name: {index: it for index, (it, kind, _) in enumerate(op.arguments) if kind == "written"}
    for name, op in _core.OPS.items()
    if op.in_paddle
}

_library = str(binding.find_library())
paddle.utils.cpp_extension.load_op_meta_info_and_register_op(_library)
_dispatch = paddle._C_ops._run_custom_op


def direct_caller(fallback: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """Like Paddle's eager dispatch, without its copy of every custom op's description."""
    entry = ctypes.cast(ctypes.CDLL(_library).paddle_tune_run_directly, ctypes.c_void_p).value
    assert entry
    return _core.direct_caller(entry, {PREFIX + it: _core.OPS[it] for it in WRITTEN}, fallback)


_run_custom_op = direct_caller(_dispatch)


def run(op: str, arguments: Sequence[Any]) -> list[Tensor]:
    """Runs a custom op, or adds it to the program being traced."""
    is_eager = paddle.in_dynamic_mode()
    if is_eager and WRITTEN[op]:
        for index, name in WRITTEN[op].items():
            _refuse_strided(name, arguments[index])
    try:
        outputs: list[Tensor] = (_run_custom_op if is_eager else _dispatch)(PREFIX + op, *arguments)
    except RuntimeError as error:
        if str(error).startswith(_UNTUNED):
            raise _core.UntunedError(str(error).removeprefix(_UNTUNED)) from None
        raise
    if not is_eager:
        for output in outputs:  # Else a program with a trainable layer wants our gradient.
            output.stop_gradient = True
    return outputs


def _refuse_strided(name: str, written: Tensor) -> None:
    """Paddle would hand the op a copy."""
    if not written.is_contiguous() and 0 not in written.shape:
        strides, shape = written.strides, list(written.shape)
        raise ValueError(f"{name} must be contiguous, but has strides {strides} for shape {shape}")


def traced_whole(function: _Function) -> _Function:
    """Makes `to_static` call the function on symbolic tensors instead of rewriting its code."""
    paddle.jit.marker.unified(function)
    return function


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is recording the work on this tensor."""
    return bool(tensor.place.is_gpu_place() and paddle.device.is_current_stream_capturing())
