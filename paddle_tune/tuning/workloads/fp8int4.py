"""The fp8 x int4 GEMM in every variant, dense and grouped by expert."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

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

FAST_ACCUM_BOUND = 1e-2
_DENSE_WORKSPACE = 64 * 2**20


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
            self.tolerance = FAST_ACCUM_BOUND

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
        groups = self._scale_groups

        def by_group(matrix: NDArray[Any]) -> NDArray[np.float64]:
            """From [row, K] to [group, row, K within it], with zeros after a ragged end."""
            size = self._op.groupsize if self._has_groups else self.cell.k
            padded = np.zeros((len(matrix), groups * size))
            padded[:, : self.cell.k] = matrix
            return padded.reshape(len(matrix), groups, size).transpose(1, 0, 2)

        def of_columns(name: str) -> NDArray[np.float64]:
            values = read(name, [expert], groups * self.cell.n).reshape(groups, 1, -1)
            return values[:, :, columns].astype(np.float64)

        shifts = (4 * (columns[:, None] % 2)).astype(np.int8)
        codes = self.channel_pairs(read, expert, columns) >> shifts & 15
        weights = (codes >> 1) ^ -(codes & 1)  # Zigzag: 0, -1, 1, -2, ...
        x = by_group(x)
        terms = x @ by_group(weights).transpose(0, 2, 1) * of_columns("scale")
        if self._op.zero_points:
            terms += x.sum(axis=2, keepdims=True) * of_columns("zero_points")
        return np.asarray(terms.sum(axis=0))
