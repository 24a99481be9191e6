"""The fp8 x int4 GEMM, in every variant."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from paddle_tune import _core
from paddle_tune.errors import InputError
from paddle_tune.store.cell import Cell
from paddle_tune.tuning.op import Op
from paddle_tune.tuning.workloads.numbers import E4M3, ERROR_BOUNDS
from paddle_tune.tuning.workloads.protocol import (
    OUT,
    CoreWorkload,
    Indices,
    Operand,
    ReadRows,
)

_FAST_ACCUM_BOUND = 1e-2
_LARGEST_WORKSPACE = 64 * 2**20
_CHUNK = 1024  # Of K in the reference, so that its float64 copies stay in the cache.
_ATOM = 16  # The packed layout's side: see csrc/gemm/formats/int4.h.


Groupsize = Literal[-1, 32, 64, 128]  # Of a scale group, along K. Per channel is -1.


@dataclass(frozen=True)
class Fp8Int4Op(Op):
    command = "fp8int4"

    groupsize: Groupsize = -1
    zero_points: bool = False
    fast_accum: bool = False

    def __post_init__(self) -> None:
        size = self.groupsize
        if size not in get_args(Groupsize):
            raise InputError(f"groupsize is {size}; use 32, 64, 128, or -1 for per channel")
        if self.zero_points and size < 0:
            raise InputError("zero points need groups; give a groupsize of 32, 64 or 128")
        if self.fast_accum and size > 0:
            raise InputError(f"fast accumulation is only per channel, not with groupsize {size}")

    @property
    def name(self) -> str:
        return _core.fp8int4_op(self.groupsize, self.zero_points, self.fast_accum)

    def workload(self, cell: Cell, dtype: str) -> "Fp8Int4":
        return Fp8Int4(cell, dtype)


class Fp8Int4(CoreWorkload):
    function = "fp8int4_gemm"

    def __init__(self, cell: Cell, dtype: str) -> None:
        super().__init__(cell)
        op, self._dtype = Fp8Int4Op.of(cell), dtype
        self._groupsize, self._zero_points = max(op.groupsize, 0), op.zero_points
        self._fast_accum = op.fast_accum
        self._scale_groups = -(-cell.k // self._groupsize) if self._groupsize else 1
        _, m, n, k = cell
        self.flops = 2.0 * m * n * k
        self.bytes = (
            m * k + n * k / 2 + 2 * n * self._scale_groups * (1 + self._zero_points) + 2 * m * n
        )
        self.tolerance = _FAST_ACCUM_BOUND if self._fast_accum else ERROR_BOUNDS[dtype]

    def operands(self) -> dict[str, Operand]:
        _, m, n, k = self.cell
        per_scale = (self._scale_groups, n) if self._groupsize else (n,)
        operands = {
            "weight": Operand("int8", (n // 2, k), is_weight=True),
            "scale": Operand("float16", per_scale, (0.005, 0.02), is_weight=True),
            "x": Operand(E4M3, (m, k)),
            OUT: Operand(self._dtype, (m, n), None),
        }
        if self._zero_points:
            operands["zero_points"] = Operand("float16", per_scale, (-0.03, 0.03), is_weight=True)
            operands["workspace"] = Operand("int8", (_LARGEST_WORKSPACE,), None)
        return operands

    def arguments(self, tensors: Mapping[str, _core.Tensor]) -> Mapping[str, object]:
        return {**tensors, "groupsize": self._groupsize, "fast_accum": self._fast_accum}

    def reference(self, read: ReadRows, rows: Indices, columns: Indices) -> NDArray[np.float64]:
        x, weights = read("x", rows), self._integer_weights(read, columns)
        scale = self._by_scale_group(read, "scale", columns)
        zero_points = (
            self._by_scale_group(read, "zero_points", columns) if self._zero_points else None
        )
        size = self._groupsize or _CHUNK
        out = np.zeros((len(rows), len(columns)))
        for index, start in enumerate(range(0, self.cell.k, size)):
            part, group = np.s_[:, start : start + size], index if self._groupsize else 0
            out += x[part] @ weights[part].astype(np.float64).T * scale[group]
            if zero_points is not None:
                out += x[part].sum(axis=1, keepdims=True) * zero_points[group]
        return out

    def _integer_weights(self, read: ReadRows, columns: Indices) -> NDArray[np.int8]:
        k = self.cell.k
        strips, strip_of_column = np.unique(columns // _ATOM, return_inverse=True)
        atoms = read("weight", strips, k * _ATOM // 2).reshape(len(strips), -1, _ATOM // 2, _ATOM)
        pairs = atoms[strip_of_column, :, columns % _ATOM // 2].reshape(len(columns), k)
        codes = np.where(columns[:, None] % 2, pairs >> 4, pairs) & 15
        weights: NDArray[np.int8] = (codes >> 1) ^ -(codes & 1)  # Zigzag: 0, -1, 1, -2, ...
        return weights

    def _by_scale_group(self, read: ReadRows, name: str, columns: Indices) -> NDArray[np.float64]:
        values = read(name, [0], self._scale_groups * self.cell.n).reshape(self._scale_groups, -1)
        return values[:, columns].astype(np.float64)
