"""What the readers return."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from paddle_tune.checkpoint.scheme import FP8_BLOCK, Variant
from paddle_tune.checkpoint.tensors import Array
from paddle_tune.errors import InputError


@dataclass(frozen=True, eq=False)
class Weights:
    """One rank's operands of a GEMM. In a stack of experts, each array gains a first axis.

    variant.format  weight                scale
    int4            packed int8 [N/2,K]   [N], or [ceil(K/groupsize),N]
    mxfp4           codes, uint8 [N,K/2]  exponents, uint8 [N,K/32]
    fp8_block       e4m3 [N,K]            float32 [ceil(N/128),ceil(K/128)]
    """

    variant: Variant
    n: int
    k: int
    weight: Array
    scale: Array
    zero_points: Array | None = None  # A float offset, like scale. Both are then float32.
    bias: Array | None = None  # [N]
    x_scale: Array | None = None  # A float32 scalar: x is quantised as e4m3(x / x_scale).
    pre_quant_scale: Array | None = None  # [K]; it multiplies x before that.
    hadamard_block_size: int = 0  # So does a Hadamard matrix of 1 and -1, on each such run of K.


def fuse(parts: Sequence[Weights]) -> Weights:
    """Joins layers that share an input, along N."""
    first = parts[0]
    if len(parts) == 1:
        return first
    for part in parts:
        if (part.variant, part.k) != (first.variant, first.k):
            raise InputError(
                f"they cannot be fused, as one is {describe(first)} and another {describe(part)}; "
                "read each on its own"
            )
        if not _transform_x_alike(first, part):
            raise InputError(
                "they cannot be fused, as their pre_quant_scale or rotation differs; "
                "read each on its own"
            )
    if first.variant.format == "fp8_block" and any(it.n % FP8_BLOCK for it in parts[:-1]):
        raise InputError(
            f"N={first.n} and the next part would share a block of {FP8_BLOCK} channels; "
            "read each on its own"
        )
    zero_points = [it.zero_points for it in parts if it.zero_points is not None]
    x_scales = [it.x_scale for it in parts if it.x_scale is not None]
    bias = next((it.bias for it in parts if it.bias is not None), None)
    if bias is not None:
        bias = _joined([np.zeros(it.n, bias.dtype) if it.bias is None else it.bias for it in parts])
    return replace(
        first,
        n=sum(part.n for part in parts),
        weight=np.concatenate([part.weight for part in parts]),
        scale=_joined([it.scale for it in parts], -1 if first.variant.format == "int4" else 0),
        zero_points=_joined(zero_points, -1) if zero_points else None,
        bias=bias,
        x_scale=np.array(np.max(x_scales)) if len(x_scales) == len(parts) else None,
    )


def describe(weights: Weights) -> str:
    variant = weights.variant
    groups = f"groupsize {variant.groupsize}" if variant.groupsize > 0 else "per channel"
    zeros = " with zero points" * variant.zero_points
    return f"{variant.format} [{weights.n},{weights.k}], {groups}{zeros}"


def _transform_x_alike(one: Weights, other: Weights) -> bool:
    scales = [1 if it.pre_quant_scale is None else it.pre_quant_scale for it in (one, other)]
    same_rotation = one.hadamard_block_size == other.hadamard_block_size
    return same_rotation and bool(np.all(scales[0] == scales[1]))


def _joined(arrays: list[Array], axis: int = 0) -> Array:
    if len({array.dtype for array in arrays}) > 1:
        arrays = [array.astype(np.float32) for array in arrays]
    return np.concatenate(arrays, axis)
