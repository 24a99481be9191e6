"""What the layouts share: checked access to a layer's tensors, and the way to the plain form."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product

import numpy as np

from paddle_tune.checkpoint.packing import ATOM, length, scaled
from paddle_tune.checkpoint.plain import (
    SYMMETRIC_ZERO,
    PlainWeights,
    per_byte,
    take_columns,
    take_rows,
)
from paddle_tune.checkpoint.scheme import PER_CHANNEL, Scheme, Variant
from paddle_tune.checkpoint.tensors import FLOATS, Array, Tensors
from paddle_tune.errors import InputError
from paddle_tune.weights.stored_words import Block, StoredWords

# Scalars by which another library rounds x, the output or the KV cache. Less rounding is harmless.
ROUNDING_SCALARS = (
    *(f".{it}_{kind}" for it in ("input", "output", *"qkv") for kind in ("scale", "zero_point")),
    *(".input_global_scale", ".activation_scale", ".input_scale_ub"),
    *(".input_quantizer._amax", ".weight_quantizer._amax"),
)
_KV_CACHE_SCALARS = (".k_scale", ".v_scale")
_MAY_BE_ZEROS = ("bias", "g_idx", "zero_point")
_MOST_THREADS = 8


class Matrix(ABC):
    """A stored layer, W [N,K]. Making one checks its tensors, and reads next to none of them.

    Each tensor under the layer's name must be one that `measure` checks, or a `harmless` scalar.
    """

    harmless: Sequence[str] = _KV_CACHE_SCALARS
    weight, scale = ".weight", ".weight_scale"  # Suffixes of the layer's name.
    group_index = ""  # That of GPTQ's g_idx, if the layout may have one.
    tile: tuple[int, int] | None = (128, 8192)  # Converted at a time; None if stored as plain.

    def __init__(self, tensors: Tensors, name: str, scheme: Scheme) -> None:
        self.tensors, self.name, self.scheme = tensors, name, scheme
        self.claimed: set[str] = set()
        self.n, self.k = self.measure()
        if self.k % ATOM:
            raise InputError(f"K={self.k} is not a multiple of {ATOM}")
        for suffix, size in (".bias", self.n), (".pre_quant_scale", self.k):
            if self.has(suffix):
                self.shape(suffix, FLOATS, size)
        self._check_tensors()
        if (reordered := self.order() is not None) != self.scheme.reordered:
            self.scheme = replace(self.scheme, reordered=reordered)
        self._check_zero_points(self.zeros(slice(0, min(self.n, ATOM))))
        self.x_scale()

    @abstractmethod
    def measure(self) -> tuple[int, int]:
        """N and K, after a call of `shape` for each tensor that the layout applies."""

    def elements(self, stored: Array, rows: slice, columns: slice) -> Array:
        """A tile of the weight tensor, in whole atoms, as `PlainWeights` holds it."""
        count = per_byte(self.scheme.format)
        return (stored.view(np.uint8) if count == 2 else stored)[rows, scaled(columns, count)]

    @property
    def has_blocks(self) -> bool:
        """Whether `block` gives its elements."""
        return False

    def block(self, rows: slice, columns: slice) -> Block:
        """The same tile as it is stored."""
        raise NotImplementedError

    def scales(self, rows: slice) -> Array:
        """[rows,G], where G is 1 for a scale per channel."""
        stored = self.array(self.scale)
        stored = stored.reshape(1 if stored.size == 1 else self.n, -1)
        return np.broadcast_to(stored, (self.n, stored.shape[1]))[rows]

    def zeros(self, rows: slice) -> Array | None:
        """uint8 [rows,G]: the stored integer that stands for zero. None is `SYMMETRIC_ZERO`."""
        return None

    def channel_scale(self) -> float | None:
        return None

    def x_scale(self) -> float | None:
        is_static = self.scheme.static_x and self.has(".input_scale")
        return self.positive_number(".input_scale") if is_static else None

    def order(self) -> Array | None:
        """The columns sorted by scale group, unless they are so already."""
        if not (self.group_index and self.has(self.group_index)):
            if self.scheme.reordered:
                raise InputError("its scale groups follow activation order, but it has no g_idx")
            return None
        groups, in_order = self.array(self.group_index), np.arange(self.k) // self._groupsize()
        if (groups == in_order).all():
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if (groups[order] != in_order).any():
            raise InputError(f"its g_idx does not give each group {self._groupsize()} columns")
        return order

    def read(
        self, rows: slice, columns: slice, variant: Variant, as_stored: bool = False
    ) -> PlainWeights:
        """Any rows, and whole atoms of K. Those of a reordered layer count in `order`.

        `as_stored` allows elements that are `StoredWords`.
        """
        atoms = slice(rows.start // ATOM * ATOM, min(rows.stop + -rows.stop % ATOM, self.n))
        groups: Array = np.zeros(1, int)
        if variant.groupsize != PER_CHANNEL:
            groups = np.arange(columns.start, columns.stop, variant.groupsize) // self._groupsize()
        self._check_zero_points(zeros := self.zeros(atoms))
        scales = finite(self.scales(atoms).take(groups, axis=1), "scale")
        if variant.zero_points and zeros is None:
            zeros = np.full((len(scales), 1), SYMMETRIC_ZERO[variant.format], np.uint8)
        if zeros is not None:
            zeros = zeros.take(groups, axis=1, mode="clip") if variant.zero_points else None
        x_scale, factor = self.x_scale(), self.channel_scale()
        weights = PlainWeights(
            variant,
            length(atoms),
            length(columns),
            self._elements(atoms, columns, as_stored),
            scales,
            zeros,
            None if factor is None else np.full(length(atoms), factor, np.float32),
            bias=self.vector(".bias", atoms),
            x_scale=None if x_scale is None else np.array(x_scale, np.float32),
            hadamard_block_size=self.scheme.hadamard_block_size,
        )
        own = slice(rows.start - atoms.start, rows.stop - atoms.start)
        return weights if rows == atoms else take_rows(weights, own)

    def full_name(self, suffix: str) -> str:
        """What does not start with a dot is a whole name already."""
        return self.name + suffix if suffix[0] == "." else suffix

    def has(self, suffix: str) -> bool:
        return self.full_name(suffix) in self.tensors

    def first_of(self, *suffixes: str) -> str:
        return next(filter(self.has, suffixes), suffixes[0])

    def shape(self, suffix: str, dtypes: Sequence[str], *wanted: int | None) -> tuple[int, ...]:
        """A tensor's shape, checked against the sizes, if any are given. None is any size."""
        dtype, shape, _, _ = self.tensors.header(name := self.full_name(suffix))
        sizes_fit = shape == wanted or (
            len(shape) == len(wanted)
            and all(size in (None, found) for size, found in zip(wanted, shape, strict=True))
        )
        if dtype not in dtypes or 0 in shape or (wanted and not sizes_fit):
            sizes = ",".join("any" if size is None else str(size) for size in wanted)
            raise InputError(
                f"its tensor {suffix.lstrip('.')} is {dtype} [{','.join(map(str, shape))}], but "
                f"the {self.scheme.layout} layout needs {' or '.join(dtypes)} [{sizes or '...'}]; "
                "check the checkpoint's quantisation settings"
            )
        self.claimed.add(name)
        return shape

    def check_scales(self, n: int, k: int) -> None:
        """[N,G], or without groups also [N], or one for the whole matrix."""
        shape = self.shape(self.scale, FLOATS)
        if self.scheme.groupsize != PER_CHANNEL or (shape != (n,) and math.prod(shape) != 1):
            self.shape(self.scale, FLOATS, n, self.group_count(k))

    def group_count(self, k: int) -> int:
        return 1 if self.scheme.groupsize == PER_CHANNEL else -(-k // self.scheme.groupsize)

    def array(self, suffix: str) -> Array:
        return self.tensors.array(self.full_name(suffix))

    def vector(self, suffix: str, part: slice = slice(None)) -> Array | None:
        return finite(self.array(suffix)[part].copy(), suffix) if self.has(suffix) else None

    def positive_number(self, suffix: str) -> float:
        self.shape(suffix, FLOATS)
        values = self.array(suffix).astype(np.float32).ravel()
        if len(values) != 1 or not 0 < values[0] < np.inf:
            found = values[0] if len(values) == 1 else f"{len(values)} values"
            raise InputError(f"its {suffix.lstrip('.')} must be one positive number, not {found}")
        return float(values[0])

    def _groupsize(self) -> int:
        return (
            self.k if self.scheme.groupsize == PER_CHANNEL else min(self.scheme.groupsize, self.k)
        )

    def _check_tensors(self) -> None:
        # As in a stack, "_bias" may stand for ".bias". With a dot after it, it is another module.
        joined = self.tensors.starting_with(self.name + "_")
        own = (it for it in joined if "." not in it.removeprefix(self.name))
        for name in *self.tensors.starting_with(self.name + "."), *own:
            suffix = name.removeprefix(self.name)
            if name in self.claimed:
                self.tensors.check_whole(name, suffix.endswith(_MAY_BE_ZEROS))
            elif suffix in self.harmless and math.prod(self.tensors.header(name).shape) == 1:
                self.claimed.add(name)
            else:
                raise unapplied(name, f"the {self.scheme.layout} layout")
        scales = self.array(self.scale)
        bits = scales.view(f"u{scales.itemsize}")
        if not (bits.flat[0] or bits.any()):
            raise InputError("its scales are all zero, as no model's are; download it again")

    def _check_zero_points(self, zeros: Array | None) -> None:
        if zeros is None or self.scheme.asymmetric:
            return
        if (odd := zeros[zeros != (usual := SYMMETRIC_ZERO[self.scheme.format])]).size:
            raise InputError(
                f"the settings call it symmetric, but it has a zero point of {odd[0]}, not "
                f"{usual}; check sym, zero_point and checkpoint_format"
            )

    def _elements(self, rows: slice, columns: slice, as_stored: bool) -> Array | StoredWords:
        if as_stored and self.has_blocks:
            shape = length(rows), length(columns) // per_byte(self.scheme.format)
            return StoredWords([self.block(rows, columns)], shape)
        stored, form = self.array(self.weight), self.scheme.format
        order = self.order() if self.scheme.reordered else None
        if order is not None:
            whole = self._converted(stored, rows, slice(0, self.k))
            return _in_tiles(
                lambda tile, part: take_columns(whole[tile], form, order[part]),
                *(slice(0, len(whole)), columns, (32, self.k), per_byte(form)),
            )
        return self._converted(stored, rows, columns)

    def _converted(self, stored: Array, rows: slice, columns: slice) -> Array:
        if self.tile is None:
            return self.elements(stored, rows, columns)
        return _in_tiles(
            lambda *tile: self.elements(stored, *tile),
            *(rows, columns, self.tile, per_byte(self.scheme.format)),
        )


def unapplied(tensor: str, owner: str) -> InputError:
    return InputError(
        f"it has the tensor {tensor}, which is no part of {owner} and which paddle_tune would not "
        "apply; export the model without it, or with it folded into the weights"
    )


def finite(values: Array, what: str) -> Array:
    if values.dtype.itemsize == 1:  # The NaN of e8m0 is 0xFF, and that of e4m3 has either sign.
        is_finite = (
            (values.view(np.uint8) | (0 if values.dtype == np.uint8 else 0x80)) < 255
        ).all()
    elif values.dtype.itemsize == 2:  # NumPy converts these one at a time.
        infinity = np.array(np.inf, values.dtype).view(np.uint16)
        is_finite = (values.view(np.uint16) & 0x7FFF).max(initial=0) < infinity
    else:
        is_finite = np.isfinite(values).all()
    if not is_finite:
        raise InputError(f"its {what.lstrip('.')} holds NaN or infinity; quantise the model again")
    return values


def _in_tiles(
    convert: Callable[[slice, slice], Array],
    rows: slice,
    columns: slice,
    tile: tuple[int, int],
    count: int,
) -> Array:
    """Tiles keep NumPy's temporaries in the cache. `count` weights make a byte."""
    elements = np.empty((length(rows), length(columns) // count), np.uint8)

    def fill(corner: tuple[int, int]) -> None:
        row, column = corner
        part = convert(
            slice(row, min(row + tile[0], rows.stop)),
            slice(column, min(column + tile[1], columns.stop)),
        )
        top, left = row - rows.start, (column - columns.start) // count
        elements[top : top + part.shape[0], left : left + part.shape[1]] = part

    corners = list(
        product(range(rows.start, rows.stop, tile[0]), range(columns.start, columns.stop, tile[1]))
    )
    # Starting threads for less, as for each of many small experts, costs more than it saves.
    threads = min(length(rows) * length(columns) // (2 * math.prod(tile)), _MOST_THREADS)
    if threads > 1 and (threads := min(threads, len(os.sched_getaffinity(0)))) > 1:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, corners))
    else:
        list(map(fill, corners))
    return elements
