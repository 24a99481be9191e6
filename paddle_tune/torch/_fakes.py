"""Each op's outputs, without values. The core's own rules cannot take torch's symbolic sizes.

Shapes are not checked here, so that a bad call reaches the core, and gets its error, when it runs.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from paddle_tune.frontend.arguments import ARGUMENTS

_Outputs = list[tuple[Sequence[Any], torch.dtype]]
_FP8, _BLOCK, _MXFP4_GROUP_PAIR = torch.float8_e4m3fn, 128, 64
_ROUNDED_GROUPSIZE, _ROUNDED_TABLE_BYTES = 128, 8


def _blocks(size: Any, length: int) -> Any:
    return (size + length - 1) // length


def _matrices(tensor: torch.Tensor) -> tuple[Sequence[Any], Any, Any]:
    """The leading sizes, the rows and the columns."""
    *leading, rows, columns = (1,) * (2 - tensor.ndim) + tuple(tensor.shape)
    return leading, rows, columns


def _four_bit_gemm(it: Any) -> _Outputs:
    _, half_n, _ = _matrices(it.weight)
    return [((*it.x.shape[:-1], 2 * half_n), getattr(torch, it.out_dtype))]


def _product(it: Any) -> _Outputs:
    _, rows, columns = _matrices(it.b)
    return [((*it.a.shape[:-1], rows if it.transposed else columns), it.a.dtype)]


def _fp8_and_scales(it: Any, inputs_of_each: int) -> _Outputs:
    tokens, k = it.x.shape[:-1], _matrices(it.x)[2] // inputs_of_each
    groups = [_blocks(k, it.groupsize)] if it.groupsize > 0 else []
    return [((*tokens, k), _FP8), ((*tokens, *groups), torch.float32)]


def _fp8_blocks(it: Any) -> _Outputs:
    stack, n, k = _matrices(it.w)
    return [(it.w.shape, _FP8), ((*stack, _blocks(n, _BLOCK), _blocks(k, _BLOCK)), torch.float32)]


def _packed(matrix: torch.Tensor) -> _Outputs:
    stack, k, n = _matrices(matrix)
    return [((*stack, n // 2, k), torch.int8)]


def _unpacked(it: Any) -> _Outputs:
    stack, half_n, k = _matrices(it.weight)
    return [((*stack, k, 2 * half_n), torch.int8)]


def _int4_and_scale(it: Any) -> _Outputs:
    stack, k, n = _matrices(it.w)
    groups = [_blocks(k, it.groupsize)] if it.groupsize > 0 else []
    return [*_packed(it.w), ((*stack, *groups, n), getattr(torch, it.scale_dtype))]


def _mxfp4(it: Any) -> _Outputs:
    stack, n, half_k = _matrices(it.codes)
    return [
        ((*stack, n // 2, 2 * half_k), torch.int8),
        ((*stack, _blocks(2 * half_k, _MXFP4_GROUP_PAIR), n, 2), torch.uint8),
        ((*stack, n), torch.float32),
    ]


def _rounded(it: Any) -> _Outputs:
    _, half_n, k = _matrices(it.weight)
    return [
        (it.weight.shape, torch.int8),
        ((_blocks(k, _ROUNDED_GROUPSIZE), 2 * half_n, _ROUNDED_TABLE_BYTES), torch.uint8),
        ((2 * half_n,), torch.float32),
    ]


# For each op that torch gets: the number of its outputs, and their shapes and dtypes.
RULES: dict[str, tuple[int, Callable[[Any], _Outputs]]] = {
    "fp8_block_gemm": (0, lambda it: []),
    "fp8fp4_gemm": (1, _four_bit_gemm),
    "fp8fp4_grouped_gemm": (1, _four_bit_gemm),
    "fp8fp4_grouped_gemm_masked": (1, _four_bit_gemm),
    "fp8int4_gemm": (1, _four_bit_gemm),
    "fp8int4_grouped_gemm": (1, _four_bit_gemm),
    "fp8int4_grouped_gemm_masked": (1, _four_bit_gemm),
    "fp8int4_rounded_gemm": (1, _four_bit_gemm),
    "gather_rows": (1, lambda it: [((*it.index.shape, *it.x.shape[1:]), it.x.dtype)]),
    "matmul": (1, _product),
    "mixed_mm": (1, _product),
    "moe": (1, lambda it: [(it.x.shape, it.x.dtype)]),
    "pack_int4": (1, lambda it: _packed(it.q)),
    "pack_mxfp4": (3, _mxfp4),
    "quantize_fp8": (2, lambda it: _fp8_and_scales(it, 1)),
    "quantize_fp8_blocks": (2, _fp8_blocks),
    "quantize_int4": (2, _int4_and_scale),
    "quantize_int4_mse": (2, _int4_and_scale),
    "round_int4": (3, _rounded),
    "swiglu_fp8": (2, lambda it: _fp8_and_scales(it, 2)),
    "unpack_int4": (1, _unpacked),
}


def refuse_unloaded(op: str, arguments: Sequence[Any]) -> None:
    """One meta tensor among real ones would select the fake kernel, which computes nothing."""
    first, device = ARGUMENTS[op][0][0], arguments[0].device
    for (name, *_), value in zip(ARGUMENTS[op], arguments, strict=True):
        if isinstance(value, torch.Tensor) and value.device.type == "meta" != device.type:
            raise ValueError(f"{name} is on meta, but {first} is on {device}; load its values")


def fake_outputs(op: str, arguments: Sequence[Any]) -> list[torch.Tensor]:
    refuse_unloaded(op, arguments)
    named = {name: value for (name, *_), value in zip(ARGUMENTS[op], arguments, strict=True)}
    _, rule = RULES[op]
    outputs = rule(SimpleNamespace(**named))
    return [arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in outputs]
