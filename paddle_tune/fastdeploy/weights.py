"""From the tensors that FastDeploy's loaders hand over, to our operands in a layer's parameters."""

import os
from functools import cache
from typing import Any

import numpy as np

from paddle_tune import _core, ops
from paddle_tune.checkpoint.layouts import ernie
from paddle_tune.checkpoint.scheme import Scheme
from paddle_tune.checkpoint.tensors import Array, Header, TensorFiles
from paddle_tune.checkpoint.weights import Weights
from paddle_tune.errors import InputError
from paddle_tune.ops._paddle import Tensor, paddle

GROUPSIZE = 128  # Of weights that are quantised while they load, as in FastDeploy.
_CACHE_VARIABLE = "FD_ENABLE_MODEL_LOAD_CACHE"
_STORED_DTYPES = {"int8": "I8", "uint8": "U8", "float32": "F32"}


def check_layer(layer: Any, name: str, *sizes: tuple[int, int]) -> None:
    """Refuses each (N, K) that no kernel takes, and the loaders that would bypass our packing."""
    for n, k in sizes:
        if reason := _core.why_unsupported(_core.fp8int4_op(GROUPSIZE), n, k):
            raise InputError(f"{name} cannot be w4afp8: {reason}")
    if layer.fd_config.load_config.dynamic_load_weight:
        raise InputError(
            "--dynamic-load-weight writes w4afp8 weights in FastDeploy's layout, which "
            "paddle_tune's kernels cannot read; drop it, or take paddle_tune out of FD_PLUGINS"
        )
    if os.environ.get(_CACHE_VARIABLE, "0") not in ("", "0"):
        raise InputError(
            f"{_CACHE_VARIABLE} does not record whose layout its w4afp8 weights are in; "
            "unset it, or take paddle_tune out of FD_PLUGINS"
        )


def streams_weights(layer: Any) -> bool:
    """Whether the loader fills parameters piece by piece, and hands over no state dict."""
    return bool(layer.fd_config.load_config.load_choices == "default_v1")


def new_parameter(layer: Any, shape: list[int], dtype: Any) -> Any:
    zeros = paddle.nn.initializer.Constant(0)
    parameter = layer.create_parameter(shape, dtype=dtype, default_initializer=zeros)
    parameter.stop_gradient = True
    return parameter


def store(layer: Any, name: str, value: Tensor | Array) -> None:
    """In place where it fits: experts are reloaded under CUDA graphs that hold their address."""
    tensor = paddle.to_tensor(value) if isinstance(value, np.ndarray) else value
    old = getattr(layer, name, None)
    if old is None or not old._is_initialized() or _form(old) != _form(tensor):
        setattr(layer, name, new_parameter(layer, tensor.shape, tensor.dtype))
    getattr(layer, name).set_value(tensor)
    getattr(layer, name).stop_gradient = True


def _form(tensor: Tensor) -> tuple[list[int], Any]:
    return list(tensor.shape), tensor.dtype


@cache
def hadamard(size: int) -> Array:
    """Sylvester's matrix of 1 and -1. It is symmetric, and its square is size times I."""
    if size == 1:
        return np.ones((1, 1), np.float32)
    return np.kron(np.array([[1, 1], [1, -1]], np.float32), hadamard(size // 2))


def quantized(w: Tensor, n: int, k: int, hadamard_size: int = 1) -> tuple[Tensor, Tensor]:
    """Float weights [K,N] to packed ones and their scales, for x times that Hadamard matrix."""
    if list(w.shape) != [k, n] or not w.is_floating_point():
        raise InputError(
            f"its weight is {_dtype_name(w)} {list(w.shape)}, but must be floats [{k}, {n}]; "
            "check is_quantized in the quantisation settings"
        )
    w = w.detach()
    if hadamard_size > 1:
        inverse = paddle.to_tensor(hadamard(hadamard_size) / hadamard_size, place=w.place)
        runs = w.astype("float32").reshape([-1, hadamard_size, n])
        w = paddle.matmul(inverse, runs).reshape([k, n])
    return ops.quantize_int4(w, GROUPSIZE, "float32")


def converted(tensors: dict[str, Tensor], n: int, k: int, is_permuted: bool) -> Weights:
    """One stored projection, from its quant_weight, weight_scale and any activation_scale."""
    is_static = "activation_scale" in tensors
    scheme = Scheme("ernie_w4afp8" if is_permuted else "ernie_plain", static_x=is_static)
    layout = ernie.PermutedW4AFP8 if is_permuted else ernie.Plain
    matrix = layout(_Loaded(tensors), "", scheme)
    if (matrix.n, matrix.k) != (n, k):
        raise InputError(
            f"it is stored with N={matrix.n} and K={matrix.k}, but the layer has N={n} and K={k}; "
            "serve the checkpoint with the tensor parallel size that it was split for"
        )
    variant = matrix.scheme.variant()
    if variant.problem:
        raise InputError(variant.problem)
    return matrix.read(slice(0, n), slice(0, k), variant)


class _Loaded(TensorFiles):
    """Tensors that FastDeploy has read already, for the checkpoint reader's layouts."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._arrays: dict[str, Array] = {
            f".{name}": (it.astype("float32") if it.is_floating_point() else it).numpy()
            for name, it in tensors.items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def header(self, name: str) -> Header:
        array = self._arrays[name]
        return Header(_STORED_DTYPES.get(array.dtype.name, array.dtype.name), array.shape, "", 0)

    def array(self, name: str) -> Array:
        return self._arrays[name]


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")
