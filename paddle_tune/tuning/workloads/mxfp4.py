"""The fp8 x MXFP4 GEMM, dense and grouped by expert. See csrc/gemm/formats/mxfp4.h."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paddle_tune import _core
from paddle_tune.models.sharding import Kind
from paddle_tune.store.cell import Cell
from paddle_tune.tuning.op import Experts, Op
from paddle_tune.tuning.workloads.four_bit import FourBit
from paddle_tune.tuning.workloads.protocol import Indices, Operand, ReadRows
from paddle_tune.tuning.workloads.routing import Layout, Rows, kinds_of

_GROUPSIZE = 32
_TABLE_BYTES, _UNIT_TABLE = 8, 8
_TABLE_OFFSETS = (80, 112, _TABLE_BYTES)  # The top five tables: a channel's exponents lie close.
_SCALES = (2e-4, 8e-4)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Fp8Fp4Op(Op):
    command, format = "fp8int4", "mxfp4"

    layout: Layout = "dense"
    experts: Experts = 1

    @property
    def name(self) -> str:
        return _core.fp8fp4_op(self.layout, self.experts)

    def workload(self, cell: Cell, dtype: str) -> "Fp8Fp4":
        return Fp8Fp4(cell, dtype, Rows(self.layout, cell.m, self.experts))

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return kinds_of(self.layout)


class Fp8Fp4(FourBit):
    family = "fp8fp4"

    def scales(self) -> dict[str, Operand]:
        shape = -(-self.cell.k // (2 * _GROUPSIZE)), self.cell.n, 2
        return {
            "table_offsets": self.rows.weight("uint8", shape, _TABLE_OFFSETS),
            "scale": self.rows.weight("float32", (self.cell.n,), _SCALES),
        }

    def product(
        self, read: ReadRows, x: NDArray[np.float64], expert: int, columns: Indices
    ) -> NDArray[np.float64]:
        n, k = self.cell.n, self.cell.k
        words = self.channel_pairs(read, expert, columns).view(np.uint32)
        is_odd = columns[:, None].astype(np.uint32) % 2
        codes = np.empty((len(columns), k), np.uint8)
        for j in range(4):
            signs = words >> (8 * j + 7 - 4 * is_odd) & 1
            codes[:, j::4] = words >> (4 * j + 16 * is_odd) & 7 | signs << 3
        values = _E2M1.take(codes)

        offsets = read("table_offsets", [expert], -(-k // (2 * _GROUPSIZE)) * n * 2)
        offsets = offsets.reshape(-1, n, 2)[:, columns].transpose(1, 0, 2).reshape(len(columns), -1)
        powers = 2.0 ** (offsets / _TABLE_BYTES - _UNIT_TABLE)
        values.reshape(len(columns), -1, _GROUPSIZE)[:] *= powers[:, : k // _GROUPSIZE, None]
        return np.asarray(x @ values.T * read("scale", [expert])[0, columns])
