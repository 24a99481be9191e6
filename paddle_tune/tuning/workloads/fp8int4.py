"""The fp8 x int4 GEMM in every variant, dense and grouped by expert."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from paddle_tune import _core
from paddle_tune.errors import InputError
from paddle_tune.models.sharding import Kind
from paddle_tune.store.cell import Cell
from paddle_tune.tuning.op import Experts, Op
from paddle_tune.tuning.workloads.four_bit import FourBit
from paddle_tune.tuning.workloads.protocol import Indices, Operand, ReadRows
from paddle_tune.tuning.workloads.routing import Rows

if TYPE_CHECKING:
    from paddle_tune.checkpoint import Variant

_FAST_ACCUM_BOUND = 1e-2
_DENSE_WORKSPACE = 64 * 2**20
_CHUNK = 1024  # Of K in the reference, so that its float64 copies stay in the cache.


Groupsize = Literal[-1, 32, 64, 128]  # Of a scale group, along K. Per channel is -1.


@dataclass(frozen=True)
class _Int4Op(Op):
    format = "int4"

    groupsize: Groupsize = -1
    zero_points: bool = False

    def __post_init__(self) -> None:
        size = self.groupsize
        if size not in get_args(Groupsize):
            raise InputError(f"groupsize is {size}; use 32, 64, 128, or -1 for per channel")
        if self.zero_points and size < 0:
            raise InputError("zero points need groups; give a groupsize of 32, 64 or 128")

    def runs(self, stored: "Variant") -> bool:
        ours = self.format, self.groupsize, self.zero_points
        return (stored.format, stored.groupsize, stored.zero_points) == ours


@dataclass(frozen=True)
class Fp8Int4Op(_Int4Op):
    command = "fp8int4"

    fast_accum: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fast_accum and (size := self.groupsize) > 0:
            raise InputError(f"fast accumulation is only per channel, not with groupsize {size}")

    @property
    def name(self) -> str:
        return _core.fp8int4_op(self.groupsize, self.zero_points, self.fast_accum)

    def workload(self, cell: Cell, dtype: str) -> "Fp8Int4":
        return Fp8Int4(cell, dtype)


@dataclass(frozen=True)
class Fp8Int4GroupedOp(_Int4Op):
    command, fast_accum = "fp8int4", False

    layout: Literal["offsets", "masked"] = "offsets"
    experts: Experts = 1

    @property
    def name(self) -> str:
        return _core.fp8int4_grouped_op(self.layout, self.groupsize, self.zero_points, self.experts)

    def workload(self, cell: Cell, dtype: str) -> "Fp8Int4":
        return Fp8Int4(cell, dtype)

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return ("expert",)


class Fp8Int4(FourBit):
    family = "fp8int4"

    def __init__(self, cell: Cell, dtype: str) -> None:
        grouped = Fp8Int4GroupedOp.parse(cell.op)
        op = grouped or Fp8Int4Op.of(cell)
        rows = Rows(grouped.layout, cell.m, grouped.experts) if grouped else Rows("dense", cell.m)
        super().__init__(cell, dtype, rows)
        self._op, self._has_groups = op, op.groupsize > 0
        self._scale_groups = -(-cell.k // op.groupsize) if self._has_groups else 1
        if op.fast_accum:
            self.tolerance = _FAST_ACCUM_BOUND

    def scales(self) -> dict[str, Operand]:
        shape = (self._scale_groups, self.cell.n) if self._has_groups else (self.cell.n,)
        scales = {"scale": self.rows.weight("float16", shape, (0.005, 0.02))}
        if self._op.zero_points:
            scales["zero_points"] = self.rows.weight("float16", shape, (-0.03, 0.03))
        return scales

    def operands(self) -> dict[str, Operand]:
        operands = super().operands()
        if self._op.zero_points:
            # A dense call works in parts, but a grouped one sums all its rows at once.
            sums = math.prod(self.rows.shape) * -(-self._scale_groups // 4) * 32
            size = _DENSE_WORKSPACE + (0 if self.rows.layout == "dense" else sums)
            operands["workspace"] = Operand("int8", (size,), None)
        return operands

    def arguments(self, tensors: Mapping[str, _core.Tensor]) -> Mapping[str, object]:
        fast = {"fast_accum": True} if self._op.fast_accum else {}
        return {**super().arguments(tensors), "groupsize": self._op.groupsize, **fast}

    def product(
        self, read: ReadRows, x: NDArray[np.float64], expert: int, columns: Indices
    ) -> NDArray[np.float64]:
        def by_scale_group(name: str) -> NDArray[np.float64]:
            values = read(name, [expert], self._scale_groups * self.cell.n)
            return values.reshape(self._scale_groups, -1)[:, columns].T.astype(np.float64)

        pairs = self.channel_pairs(read, expert, columns)
        codes = np.where(columns[:, None] % 2, pairs >> 4, pairs) & 15
        integers = (codes >> 1) ^ -(codes & 1)  # Zigzag: 0, -1, 1, -2, ...
        scale = by_scale_group("scale")
        zero_points = by_scale_group("zero_points") if self._op.zero_points else None
        group = np.arange(self.cell.k) // (self._op.groupsize if self._has_groups else self.cell.k)
        out = np.zeros((len(x), len(columns)))
        for start in range(0, self.cell.k, _CHUNK):
            part = np.s_[start : start + _CHUNK]
            weights = integers[:, part] * scale.take(group[part], axis=1)
            if zero_points is not None:
                weights += zero_points.take(group[part], axis=1)
            out += x[:, part] @ weights.T
        return out
