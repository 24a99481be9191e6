"""What the layouts share: checked access to a layer's tensors, and the way to our int4 operands."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from paddle_tune.checkpoint.packing import Coding, length, place
from paddle_tune.checkpoint.scheme import PER_CHANNEL, Scheme, Variant
from paddle_tune.checkpoint.tensors import FLOATS, Array, TensorFiles
from paddle_tune.checkpoint.weights import Weights
from paddle_tune.errors import InputError

_SYMMETRIC_ZERO = 8


class Matrix(ABC):
    """A stored layer, W [N,K]. Making one checks its tensors' headers and reads no weights."""

    is_half = False  # It is the gate or the up projection alone, though named for both.

    def __init__(self, tensors: TensorFiles, name: str, scheme: Scheme) -> None:
        self.tensors, self.name, self.scheme = tensors, name, scheme
        self.n, self.k = self.measure()

    @abstractmethod
    def measure(self) -> tuple[int, int]:
        """N and K."""

    @abstractmethod
    def read(self, rows: slice, columns: slice, variant: Variant) -> Weights:
        """A range of N and one of K, in whole atoms, as arrays of their own."""

    def full_name(self, suffix: str) -> str:
        """What does not start with a dot or an underscore is a whole name already."""
        return self.name + suffix if suffix[0] in "._" else suffix

    def has(self, suffix: str) -> bool:
        return self.full_name(suffix) in self.tensors

    def first_of(self, *suffixes: str) -> str:
        return next(filter(self.has, suffixes), suffixes[0])

    def shape(self, suffix: str, dtypes: Sequence[str], *wanted: int | None) -> tuple[int, ...]:
        """A tensor's shape, checked against the sizes, if any are given. None is any size."""
        dtype, shape, *_ = self.tensors.header(self.full_name(suffix))
        sizes_fit = len(shape) == len(wanted) and all(
            size in (None, found) for size, found in zip(wanted, shape, strict=True)
        )
        if dtype not in dtypes or 0 in shape or (wanted and not sizes_fit):
            sizes = ",".join("any" if size is None else str(size) for size in wanted)
            raise InputError(
                f"its tensor {suffix.lstrip('._')} is {dtype} [{','.join(map(str, shape))}], but "
                f"the {self.scheme.layout} layout needs {' or '.join(dtypes)} [{sizes or '...'}]; "
                "check the checkpoint's quantisation settings"
            )
        return shape

    def array(self, suffix: str) -> Array:
        return self.tensors.array(self.full_name(suffix))

    def vector(self, suffix: str, size: int, part: slice) -> Array | None:
        if not self.has(suffix):
            return None
        self.shape(suffix, FLOATS, size)
        return finite(self.array(suffix)[part].copy(), suffix)

    def positive_number(self, suffix: str) -> float:
        self.shape(suffix, FLOATS)
        values = self.array(suffix).astype(np.float32).ravel()
        if len(values) != 1 or not 0 < values[0] < np.inf:
            found = values[0] if len(values) == 1 else f"{len(values)} values"
            raise InputError(f"its {suffix.lstrip('.')} must be one positive number, not {found}")
        return float(values[0])


class Int4Matrix(Matrix):
    coding: Coding = "twos_complement"
    weight_suffix = ".weight"
    tile = (64, 8192)  # Of N and K, converted at a time so that the steps stay in the cache.

    @abstractmethod
    def pairs(self, stored: Array, rows: slice, columns: slice) -> Array:
        """A tile of the weight tensor as pairs, in the layout's own coding."""

    @abstractmethod
    def scales(self, rows: slice) -> Array:
        """[G,rows], where G is 1 for a scale per channel."""

    def zeros(self, rows: slice) -> Array | None:
        """[G,rows], from 0 to 15: the stored nibble that stands for zero."""
        return None

    def x_scale(self) -> float | None:
        is_static = self.scheme.static_x and self.has(".input_scale")
        return self.positive_number(".input_scale") if is_static else None

    def group_count(self, k: int) -> int:
        return 1 if self.scheme.groupsize == PER_CHANNEL else -(-k // self.scheme.groupsize)

    def read(self, rows: slice, columns: slice, variant: Variant) -> Weights:
        scale, zero_points = self._scales_and_zero_points(rows, columns, variant)
        x_scale = self.x_scale()
        return Weights(
            variant,
            length(rows),
            length(columns),
            self._packed(rows, columns),
            scale,
            zero_points,
            bias=self.vector(".bias", self.n, rows),
            x_scale=None if x_scale is None else np.array(x_scale, np.float32),
            pre_quant_scale=self.vector(".pre_quant_scale", self.k, columns),
            hadamard_block_size=self.scheme.hadamard_block_size,
        )

    def _packed(self, rows: slice, columns: slice) -> Array:
        stored = self.array(self.weight_suffix)
        weight = np.empty((length(rows) // 2, length(columns)), np.int8)
        tile_n, tile_k = self.tile
        tile_n *= max(tile_k // length(columns), 1)
        tiles = product(_steps(rows, tile_n), _steps(columns, tile_k))
        for (from_rows, to_rows), (from_columns, to_columns) in tiles:
            pairs = self.pairs(stored, from_rows, from_columns)
            place(pairs, self.coding, weight, to_rows, to_columns)
        return weight

    def _scales_and_zero_points(
        self, rows: slice, columns: slice, variant: Variant
    ) -> tuple[Array, Array | None]:
        stored_groupsize = self.k if self.scheme.groupsize == PER_CHANNEL else self.scheme.groupsize
        groups: Array | int = 0
        if variant.groupsize != PER_CHANNEL:
            starts = np.arange(columns.start, columns.stop, variant.groupsize)
            groups = starts // min(stored_groupsize, self.k)
        scale = finite(np.array(self.scales(rows)[groups], order="C"), "scale")
        zeros = self.zeros(rows)
        if variant.zero_points and zeros is not None:
            # The ops take both in one dtype, and this product is exact only in float32.
            scale = scale.astype(np.float32)
            return scale, scale * (_SYMMETRIC_ZERO - zeros[groups].astype(np.int8))
        if zeros is not None and (zeros != _SYMMETRIC_ZERO).any():
            raise InputError(
                f"the settings call it symmetric, but it has a zero point of "
                f"{zeros[zeros != _SYMMETRIC_ZERO][0]}, not {_SYMMETRIC_ZERO}; "
                "check sym, zero_point and checkpoint_format"
            )
        return scale, None


def finite(values: Array, what: str) -> Array:
    if not np.isfinite(values.astype(np.float32, copy=False)).all():
        raise InputError(f"its {what.lstrip('._')} holds NaN or infinity; quantise the model again")
    return values


def _steps(part: slice, step: int) -> Iterator[tuple[slice, slice]]:
    """Pieces of a range: where each lies in the whole, and where in the range."""
    for start in range(part.start, part.stop, step):
        stop = min(start + step, part.stop)
        yield slice(start, stop), slice(start - part.start, stop - part.start)
