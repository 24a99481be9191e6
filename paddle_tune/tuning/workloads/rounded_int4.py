"""The fp8 x int4 GEMM on weights rounded to e4m3. See csrc/gemm/formats/rounded_int4.h."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from paddle_tune import _core
from paddle_tune.store.cell import Cell
from paddle_tune.tuning.op import Op
from paddle_tune.tuning.workloads.four_bit import ATOM, FourBit
from paddle_tune.tuning.workloads.fp8int4 import FAST_ACCUM_BOUND, Fp8Int4Op
from paddle_tune.tuning.workloads.numbers import E4M3, decode
from paddle_tune.tuning.workloads.protocol import Indices, Operand, ReadRows
from paddle_tune.tuning.workloads.routing import Rows

if TYPE_CHECKING:
    from paddle_tune.checkpoint import Variant

GROUPSIZE = 128
_TABLE_BYTES = 8
_TABLES = 4093  # A prime, so that neighbours along N or K, and the weights' copies, differ.
_SCALES = (2e-4, 8e-4)
_VALUES = np.array([1, 2, 3, 4, -1, -2, -3, -4, 5, 6, 7, 0, -5, -6, -7, -8], np.int8)


@dataclass(frozen=True)
class Fp8Int4RoundedOp(Op):
    command, format, rounded = "fp8int4", "int4", True

    @property
    def name(self) -> str:
        return _core.fp8int4_rounded_op()

    def workload(self, cell: Cell, dtype: str) -> "Fp8Int4Rounded":
        return Fp8Int4Rounded(cell, dtype)

    def runs(self, stored: "Variant") -> bool:
        return Fp8Int4Op(128).runs(stored)


@cache
def _some_tables() -> bytes:
    """Random bytes would not do: a table is finite, and of one sign."""
    rng, shape = np.random.default_rng(0), (-(-_TABLES // ATOM), ATOM)
    scale = (rng.uniform(0.25, 1, shape) * rng.choice([-1, 1], shape)).astype(np.float32)
    all_minus_eight = np.full((ATOM // 2, len(scale) * GROUPSIZE), -1, np.int8)
    _, tables, _ = _core.OPS["round_int4"].apply([all_minus_eight, scale], np.empty)
    return tables.tobytes()[: _TABLES * _TABLE_BYTES]


class Fp8Int4Rounded(FourBit):
    family = "fp8int4_rounded"

    def __init__(self, cell: Cell, dtype: str) -> None:
        super().__init__(cell, dtype, Rows("dense", cell.m))
        self.tolerance, self._scale_groups = FAST_ACCUM_BOUND, -(-cell.k // GROUPSIZE)

    def scales(self) -> dict[str, Operand]:
        shape = self._scale_groups, self.cell.n, _TABLE_BYTES
        return {
            "tables": Operand("uint8", shape, _some_tables(), is_weight=True),
            "scale": self.rows.weight("float32", (self.cell.n,), _SCALES),
        }

    def product(
        self, read: ReadRows, x: NDArray[np.float64], expert: int, columns: Indices
    ) -> NDArray[np.float64]:
        n, k = self.cell.n, self.cell.k
        halves = self.channel_pairs(read, expert, columns).view(np.uint16)
        own = np.where(columns[:, None] % 2, halves[:, 1::2], halves[:, ::2])
        q = _VALUES[own[..., None] >> np.arange(0, 16, 4) & 15].reshape(len(columns), k)

        stored = read("tables", [0], self._scale_groups * n * _TABLE_BYTES)
        tables = stored.reshape(-1, n, _TABLE_BYTES)[:, columns].astype(np.uint8)
        tables[tables[..., 0] >= 0x80, 4:] ^= 0xFF
        of_negatives = decode(tables.tobytes(), E4M3).reshape(tables.shape)
        groups, channels = np.arange(k) // GROUPSIZE, np.arange(len(columns))[:, None]
        values = -np.sign(q) * of_negatives[groups, channels, np.abs(q) - 1].astype(np.float64)
        return np.asarray(x @ values.T * read("scale", [0])[0, columns])
