"""The quantised GEMM, dense or by expert, in every packing that the core lists."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import product
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from paddle_tune import _core
from paddle_tune.models.sharding import Kind
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning.op import Experts, Op
from paddle_tune.tuning.workloads.numbers import E4M3, ERROR_BOUNDS, STORAGE
from paddle_tune.tuning.workloads.protocol import (
    OUT,
    CoreWorkload,
    Indices,
    Operand,
    ReadRows,
    Spread,
)
from paddle_tune.tuning.workloads.routing import (
    ContiguousRows,
    Layout,
    MaskedBlockRows,
    Rows,
    kinds_of,
)
from paddle_tune.tuning.workloads.sample_weights import Pattern, SampleWeights

if TYPE_CHECKING:
    from paddle_tune.checkpoint import Variant

# With 16-bit x, the decode may round the scaled weights to x's dtype.
_BOUNDS = {"fp8": ERROR_BOUNDS, "16bit": ERROR_BOUNDS | {"bfloat16": 4e-3}}
_FAST_ACCUM_BOUND = 1e-2
_WORKSPACE = 64 * 2**20  # Given one, a recorded graph holds no allocation.
_BLOCK, _BLOCK_SCALES = 128, (0.01, 0.03)
# By row layout, the block-scaled op and its name for the routing.
_BLOCK_SCALED_OPS = {
    "dense": ("fp8_gemm", ""),
    "contiguous": ("fp8_grouped_gemm_contiguous", "m_indices"),
    "masked": ("fp8_grouped_gemm_masked", "masked_m"),
    "offsets": ("fp8_grouped_gemm_offsets", "offsets"),
}
_LARGEST_CONTIGUOUS_ROWS = 2**19  # That are tuned by default, of all experts together.


@dataclass(frozen=True)
class GemmOp(Op):
    """Its fields are the arguments of `_core.gemm_op`."""

    packing: str
    groupsize: int = -1
    zero_points: bool = False
    layout: Layout = "dense"
    experts: Experts = 1
    fast_accum: bool = False

    @property
    def command(self) -> str:
        if self.packing == "fp8_block":
            return "grouped"
        is_fp8_by_4_bits = (self.input_format, _core.PACKINGS[self.packing].bits) == ("fp8", 4)
        return "fp8int4" if is_fp8_by_4_bits else "tune"

    @property
    def format(self) -> str:
        return _core.PACKINGS[self.packing].weight_format

    @property
    def input_format(self) -> str:
        return _core.PACKINGS[self.packing].input_format

    @property
    def rounded(self) -> bool:
        return _core.PACKINGS[self.packing].lossy

    @property
    def name(self) -> str:
        return _core.gemm_op(**vars(self))

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return kinds_of(self.layout)

    @property
    def largest_usual_m(self) -> int:
        if self.layout != "contiguous":
            return self.last_bucket
        return max(_LARGEST_CONTIGUOUS_ROWS // self.experts, 256)

    def workload(self, key: TuningKey, dtype: str) -> "Gemm":
        return BlockScaled(key) if self.packing == "fp8_block" else Gemm(key, dtype)

    def runs(self, stored: "Variant") -> bool:
        ours = self.format, self.groupsize, self.zero_points
        return (stored.format, stored.groupsize, stored.zero_points) == ours

    @classmethod
    @cache
    def variants(cls) -> list["GemmOp"]:
        found = []
        for name, packing in _core.PACKINGS.items():
            layouts, flags = (
                _BLOCK_SCALED_OPS if name == "fp8_block" else packing.layouts,
                (False, True),
            )
            for layout, groupsize, zero_points, fast_accum in product(
                layouts, sorted(packing.groupsizes), flags, flags
            ):
                with suppress(ValueError):  # The core has no such combination.
                    op = cls(name, groupsize, zero_points, cast("Layout", layout), 1, fast_accum)
                    found += [op] if cls.parse(op.name) == op else []
        return found

    @classmethod
    @lru_cache(4096)
    def parse(cls, name: str) -> "GemmOp | None":
        fields = _core.parse_gemm_op(name) if name.isascii() else None
        return cls(**fields) if fields else None


class Gemm(CoreWorkload):
    """With fp8 input, x is quantised already, so only the GEMM is timed."""

    function = "quantized_gemm"

    def __init__(self, key: TuningKey, dtype: str) -> None:
        super().__init__(key)
        self._op = op = GemmOp.of(key)
        self._dtype, self._rows = dtype, Rows(op.layout, key.m, op.experts)
        self._x_dtype = E4M3 if op.input_format == "fp8" else dtype
        self._weights = SampleWeights(
            op.packing, op.groupsize, op.zero_points, op.experts, key.n, key.k
        )
        self.m_is_a_hint = op.layout == "masked"
        is_inexact = op.fast_accum or op.rounded
        self.tolerance = _FAST_ACCUM_BOUND if is_inexact else _BOUNDS[op.input_format][dtype]
        if op.fast_accum:
            self.function = "fp8int4_gemm"  # No other op takes that attribute.

    @property
    def flops(self) -> float:
        return 2.0 * self._rows.real_rows * self.key.n * self.key.k

    @property
    def bytes(self) -> float:
        expert_bytes = sum(part.size for part in self.parts.values()) / self._op.experts
        row_bytes = self.key.k * STORAGE[self._x_dtype].itemsize + 2 * self.key.n
        return self._rows.busy_experts * expert_bytes + self._rows.real_rows * row_bytes

    @cached_property
    def parts(self) -> dict[str, Operand]:
        """The weight's tensors."""
        op, shape = self._op, (self.key.k, self.key.n)
        parts = _core.PACKINGS[op.packing].parts(shape, op.groupsize, op.zero_points)
        return {
            name: self._rows.weight(dtype, tuple(sizes), self._contents(name))
            for name, (sizes, dtype) in parts.items()
        }

    def _contents(self, part: str) -> Spread | Pattern:
        return Pattern(self._weights, part)

    @cached_property
    def _x_scale(self) -> Operand:
        return Operand("float32", self._rows.shape, (0.1, 0.4))

    def operands(self) -> dict[str, Operand]:
        rows, n, k = self._rows.shape, self.key.n, self.key.k
        operands = self.parts | {
            "x": Operand(self._x_dtype, (*rows, k), (-1.0, 1.0)),
            OUT: Operand(self._dtype, (*rows, n), None),
        }
        workspace = _WORKSPACE
        if self._x_dtype == E4M3:
            operands["x_scale"] = self._x_scale
            if self._op.zero_points and self._op.layout != "dense":  # For all rows' sums at once.
                workspace += math.prod(rows) * -(-k // (4 * self._op.groupsize)) * 32
        if self._op.layout != "dense":
            operands["routing"] = self._rows.routing
        return operands | {"workspace": Operand("int8", (workspace,), None)}

    def arguments(self, tensors: Mapping[str, _core.Tensor]) -> Mapping[str, object]:
        op = self._op
        if op.fast_accum:
            named = {"weight" if name == "codes" else name: it for name, it in tensors.items()}
            return {**named, "fast_accum": True}
        hint = self.key.m if self.m_is_a_hint else 0
        weight = {"packing": op.packing, "groupsize": op.groupsize}
        return {**tensors, **weight, "layout": op.layout, "expected_m": hint}

    def live_rows(self) -> list[range]:
        return [span for span in self._rows.spans if span]

    def reference(self, read: ReadRows, rows: Indices, columns: Indices) -> NDArray[np.float64]:
        x, experts = read("x", rows).astype(np.float64), self._rows.experts_of(rows)
        if self._x_dtype == E4M3:
            x *= self._x_scales(read, rows)
        out = np.empty((len(rows), len(columns)))
        for expert in set(experts.tolist()):
            out[experts == expert] = x[experts == expert] @ self._channels(read, expert, columns).T
        return out

    def _x_scales(self, read: ReadRows, rows: Indices) -> NDArray[np.float64]:
        return read("x_scale", rows, 1).astype(np.float64)

    def _channels(self, read: ReadRows, expert: int, columns: Indices) -> NDArray[np.float64]:
        return self._weights.channels(expert, columns).astype(np.float64)


class BlockScaled(Gemm):
    """DeepGEMM's interface: plain [N,K] weights, a scale of x for each block, and bfloat16 out."""

    def __init__(self, key: TuningKey) -> None:
        super().__init__(key, "bfloat16")
        layout, self._blocks = self._op.layout, -(-key.k // _BLOCK)
        self.function, self._routing_name = _BLOCK_SCALED_OPS[layout]
        self.m_is_a_hint = False
        rows = {"contiguous": ContiguousRows, "masked": MaskedBlockRows}.get(layout, Rows)
        self._rows = rows(layout, key.m, self._op.experts)

    def _contents(self, part: str) -> Spread:
        return _BLOCK_SCALES

    @cached_property
    def _x_scale(self) -> Operand:
        """Row-major from `moe`. Servers pass it column-major, with its rows rounded up to 4."""
        *experts, rows = self._rows.shape
        is_row_major = self._op.layout == "offsets"
        shape = (rows, self._blocks) if is_row_major else (self._blocks, -(-rows // 4) * 4)
        return Operand("float32", (*experts, *shape), _BLOCK_SCALES)

    def _x_scale_strides(self) -> tuple[int, ...]:
        *_, height, width = self._x_scale.shape
        return height * width, *((width, 1) if self._op.layout == "offsets" else (1, width))

    def arguments(self, tensors: Mapping[str, _core.Tensor]) -> Mapping[str, object]:
        names = {"x": "lhs", "codes": "rhs", "scale": "rhs_scales", "routing": self._routing_name}
        named: dict[str, object] = {names.get(name, name): it for name, it in tensors.items()}
        del named["x_scale"]
        stored, shape = tensors["x_scale"], (*self._rows.shape, self._blocks)
        strides = self._x_scale_strides()[-len(shape) :]
        named["lhs_scales"] = _core.Tensor(stored.pointer, "float32", shape, strides, stored.device)
        return named | ({"expected_m": self.key.m} if self._op.layout == "masked" else {})

    def _x_scales(self, read: ReadRows, rows: Indices) -> NDArray[np.float64]:
        indices = *np.divmod(rows[:, None], self._rows.shape[-1]), np.arange(self._blocks)
        places = sum(
            it * stride for it, stride in zip(indices, self._x_scale_strides(), strict=True)
        )
        return self._along_k(read("x_scale", np.ravel(places), 1).reshape(len(rows), -1))

    def _channels(self, read: ReadRows, expert: int, columns: Indices) -> NDArray[np.float64]:
        scales = read("scale", expert * -(-self.key.n // _BLOCK) + columns // _BLOCK)
        return np.asarray(read("codes", expert * self.key.n + columns) * self._along_k(scales))

    def _along_k(self, scales: NDArray[np.float32]) -> NDArray[np.float64]:
        return scales.astype(np.float64).repeat(_BLOCK, axis=1)[:, : self.key.k]
