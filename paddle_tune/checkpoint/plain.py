"""Quantised weights in the one plain form that every stored layout is read into."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paddle_tune.checkpoint.scheme import FP8_BLOCK, Format, Variant
from paddle_tune.checkpoint.tensors import Array
from paddle_tune.weights.storage import of_one_dtype
from paddle_tune.weights.stored_words import StoredWords

# The stored integer that stands for zero where there are no zero points.
SYMMETRIC_ZERO: dict[Format, int] = {"int4": 8, "int8": 128}


@dataclass(frozen=True, eq=False)
class PlainWeights:
    """One rank's GEMM: w[n,k] = (element[n,k] - zero[n,g]) * scales[n,g] * channel_scale[n].

    x is multiplied by `pre_quant_scale`, rotated, and gathered by `input_columns`, in that order.
    In a stack of experts each array gains a first axis. `elements` may be a view of the file.

    variant.format  elements                           scales
    int4            uint8 [N,K/2] of q + 8, low first  floats [N,G]; G is 1 per channel
    int8            uint8 [N,K] of q + 128             floats [N,G]
    mxfp4           uint8 [N,K/2] of e2m1, low first   uint8 [N,K/32], e8m0
    nvfp4           the same                           e4m3 [N,K/16]
    fp8             e4m3 [N,K]                         float32 [N,1]
    fp8_block       e4m3 [N,K]                         float32 [ceil(N/128),ceil(K/128)]
    """

    variant: Variant
    n: int
    k: int
    elements: Any  # An array, or StoredWords where the reader was asked for them.
    scales: Array
    zero_points: Array | None = None  # uint8 [N,G], in the units of `elements`.
    channel_scale: Array | None = None  # float32 [N]
    bias: Array | None = None  # [N]
    x_scale: Array | None = None  # A float32 scalar: x is quantised as e4m3(x / x_scale).
    pre_quant_scale: Array | None = None  # [in_features]
    hadamard_block_size: int = 0  # A Hadamard matrix of 1 and -1 rotates each such run of x.
    input_columns: Array | None = None  # int32 [K]: the GEMM takes x[..., input_columns].
    output_columns: Array | None = None  # int32: the layer gives out[..., output_columns].

    @property
    def in_features(self) -> int:
        return self.k if self.input_columns is None else int(self.input_columns.max()) + 1

    @property
    def out_features(self) -> int:
        return self.n if self.output_columns is None else len(self.output_columns)


def per_byte(form: Format) -> int:
    return 2 if form in ("int4", "mxfp4", "nvfp4") else 1


def take_rows(weights: PlainWeights, rows: slice | Array) -> PlainWeights:
    """Not for fp8 blocks, whose scales span rows."""
    names = ("scales", "zero_points", "channel_scale", "bias")
    taken = {name: it[rows] for name in names if (it := getattr(weights, name)) is not None}
    taken["elements"] = np.asarray(weights.elements)[rows]
    return replace(weights, n=len(taken["elements"]), **taken)


def take_columns(elements: Array, form: Format, columns: Array) -> Array:
    if per_byte(form) == 1:
        return elements.take(columns, axis=1)
    even, odd = (
        elements.take(it >> 1, axis=1) >> (4 * (it & 1)).astype(np.uint8)
        for it in (columns[0::2], columns[1::2])
    )
    taken: Array = (even & 0x0F) | (odd << 4)
    return taken


def padded(weights: PlainWeights, n: int, k: int, live: slice | None = None) -> PlainWeights:
    """[n,k], with zero weights in the new rows and outside the `live` columns."""
    variant, live = weights.variant, live or slice(0, weights.k)
    if (n, k, live) == (weights.n, weights.k, slice(0, k)):
        return weights
    groups = -(-k // variant.groupsize) if variant.groupsize > 0 else 1
    scale_rows = -(-n // FP8_BLOCK) if variant.format == "fp8_block" else n
    zero, count = SYMMETRIC_ZERO.get(variant.format, 0), per_byte(variant.format)
    zero_points = weights.zero_points
    if zero_points is None:
        codes = np.full((n, k), zero, np.uint8)
    else:
        zero_points = _grown(zero_points, n, groups)
        codes = zero_points.repeat(variant.groupsize, axis=1)[:, :k]
    stored = np.asarray(weights.elements).view(np.uint8)
    if count == 2:
        stored = np.stack([stored & 0x0F, stored >> 4], axis=-1).reshape(weights.n, -1)
    codes[: weights.n, live] = stored[:, live]
    elements = codes if count == 1 else codes[:, 0::2] | (codes[:, 1::2] << 4)
    return replace(
        weights,
        n=n,
        k=k,
        elements=np.ascontiguousarray(elements).view(weights.elements.dtype),
        scales=_grown(weights.scales, scale_rows, groups),
        zero_points=zero_points,
        channel_scale=None if weights.channel_scale is None else _grown(weights.channel_scale, n),
        bias=None if weights.bias is None else np.pad(weights.bias, (0, n - weights.n)),
    )


def joined(parts: Sequence[PlainWeights]) -> PlainWeights:
    """Along N. The parts have one variant, and transform x alike."""
    if len(parts) == 1:
        return parts[0]
    x_scales = [it.x_scale for it in parts if it.x_scale is not None]
    names = ("scales", "zero_points", "channel_scale")
    arrays: dict[str, Any] = {
        name: np.concatenate(of_one_dtype([getattr(it, name) for it in parts]))
        for name in names
        if getattr(parts[0], name) is not None
    }
    n, elements = sum(it.n for it in parts), [it.elements for it in parts]
    if all(isinstance(it, StoredWords) for it in elements):
        arrays["elements"] = StoredWords.joined(elements, (n, elements[0].shape[1]))
    else:
        arrays["elements"] = np.concatenate(elements)
    if (bias := next((it.bias for it in parts if it.bias is not None), None)) is not None:
        biases = [np.zeros(it.n, bias.dtype) if it.bias is None else it.bias for it in parts]
        arrays["bias"] = np.concatenate(of_one_dtype(biases))
    x_scale = np.array(np.max(x_scales)) if len(x_scales) == len(parts) else None
    return replace(parts[0], n=n, x_scale=x_scale, **arrays)


def _grown(array: Array, *shape: int) -> Array:
    """Padding repeats the last scale, so that it widens no channel's range of scales."""
    for axis, size in enumerate(shape):
        array = array.take(np.arange(size), axis, mode="clip")
    return array
