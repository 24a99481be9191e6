"""What the GEMMs of fp8 activations and 4-bit weights share, dense or grouped by expert."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from paddle_tune import _core
from paddle_tune.store.cell import Cell
from paddle_tune.tuning.workloads.numbers import E4M3, ERROR_BOUNDS
from paddle_tune.tuning.workloads.protocol import OUT, CoreWorkload, Indices, Operand, ReadRows
from paddle_tune.tuning.workloads.routing import Rows

ATOM = 16  # The side of the packed layouts' squares: see csrc/gemm/formats/int4.h.
_GEMMS = {"dense": "gemm", "offsets": "grouped_gemm", "masked": "grouped_gemm_masked"}


class FourBit(CoreWorkload):
    family: str  # How the names of its three functions start.

    def __init__(self, cell: Cell, dtype: str, rows: Rows) -> None:
        super().__init__(cell)
        self.rows, self._dtype, self.tolerance = rows, dtype, ERROR_BOUNDS[dtype]
        self.m_is_a_hint = rows.layout == "masked"
        self.function = f"{self.family}_{_GEMMS[rows.layout]}"

    def scales(self) -> dict[str, Operand]:
        """What goes with the packed weights."""
        raise NotImplementedError

    def product(
        self, read: ReadRows, x: NDArray[np.float64], expert: int, columns: Indices
    ) -> NDArray[np.float64]:
        raise NotImplementedError

    @property
    def flops(self) -> float:
        return 2.0 * self.rows.real_rows * self.cell.n * self.cell.k

    @property
    def bytes(self) -> float:
        n, k = self.cell.n, self.cell.k
        scales = sum(each.size for each in self.scales().values()) / len(self.rows.spans)
        return self.rows.busy_experts * (n * k / 2 + scales) + self.rows.real_rows * (k + 2 * n)

    def live_rows(self) -> list[range]:
        return [span for span in self.rows.spans if span]

    def operands(self) -> dict[str, Operand]:
        n, k = self.cell.n, self.cell.k
        return {
            "weight": self.rows.weight("int8", (n // 2, k)),
            **self.scales(),
            "x": Operand(E4M3, (*self.rows.shape, k)),
            OUT: Operand(self._dtype, (*self.rows.shape, n), None),
            **self.rows.routing,
        }

    def arguments(self, tensors: Mapping[str, _core.Tensor]) -> Mapping[str, object]:
        return {**tensors, "expected_m": self.cell.m} if self.m_is_a_hint else tensors

    def reference(self, read: ReadRows, rows: Indices, columns: Indices) -> NDArray[np.float64]:
        x, experts = read("x", rows), self.rows.experts_of(rows)
        out = np.empty((len(rows), len(columns)))
        for expert in set(experts.tolist()):
            out[experts == expert] = self.product(read, x[experts == expert], expert, columns)
        return out

    def channel_pairs(self, read: ReadRows, expert: int, columns: Indices) -> NDArray[np.int8]:
        """For each column, the K bytes that it shares with its neighbour."""
        n, k = self.cell.n, self.cell.k
        strips, strip_of_column = np.unique(columns // ATOM, return_inverse=True)
        atoms = read("weight", expert * (n // ATOM) + strips, k * ATOM // 2)
        atoms = atoms.reshape(len(strips), -1, ATOM // 2, ATOM)
        return atoms[strip_of_column, :, columns % ATOM // 2].reshape(len(columns), k)
