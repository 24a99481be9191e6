"""matmul, addmm and mixed_mm: activations times a plain matrix, held as [K,N] or as [N,K]."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from paddle_tune import _core
from paddle_tune.errors import InputError, excerpt
from paddle_tune.store.cell import Cell
from paddle_tune.tuning.workloads.numbers import ERROR_BOUNDS, TF32_BOUND
from paddle_tune.tuning.workloads.protocol import (
    OUT,
    CoreWorkload,
    Indices,
    Launch,
    Operand,
    ReadRows,
)

_WORKSPACE = 32 * 2**20  # Given one, a recorded graph holds no allocation.
_UNIT = (-1.0, 1.0)
_SCALES = (0.005, 0.02)


class _Product(CoreWorkload):
    def __init__(self, cell: Cell, dtype: str) -> None:
        """The op's name gives the dtype."""
        super().__init__(cell)
        self._name, _, variant = cell.op.partition(".")
        self._dtype, *self._variant = variant.split(".")
        if self._dtype not in ERROR_BOUNDS:
            raise InputError(f"{excerpt(cell.op)} names no dtype; write {self._name}.bfloat16")
        self._transposed = "t" in self._variant
        self.flops = 2.0 * cell.m * cell.n * cell.k
        self.tolerance = TF32_BOUND if "tf32" in self._variant else ERROR_BOUNDS[self._dtype]

    def operands(self) -> dict[str, Operand]:
        raise NotImplementedError

    @property
    def bytes(self) -> float:
        return sum(each.size for name, each in self.operands().items() if name != "workspace")

    def live_rows(self) -> list[range]:
        return [range(self.cell.m)]

    def _matrices(self, weight_dtype: str, typical_term: float) -> dict[str, Operand]:
        _, m, n, k = self.cell
        return {
            "b": Operand(weight_dtype, (n, k) if self._transposed else (k, n), _UNIT, True),
            "a": Operand(self._dtype, (m, k), _UNIT),
            OUT: Operand(self._dtype, (m, n), None, typical=typical_term * math.sqrt(k)),
        }

    def _b(self, tensors: Mapping[str, _core.Tensor]) -> _core.Tensor:
        b = tensors["b"]
        if not self._transposed:
            return b
        return _core.Tensor(b.pointer, b.dtype, b.shape[::-1], b.strides[::-1], b.device)

    def reference(self, read: ReadRows, rows: Indices, columns: Indices) -> NDArray[np.float64]:
        weights = read("b", columns, transposed=not self._transposed)
        return np.asarray(np.einsum("mk,nk->mn", read("a", rows), weights, dtype=np.float64))


class Matmul(_Product):
    """Also addmm."""

    def operands(self) -> dict[str, Operand]:
        _, m, n, k = self.cell
        operands = self._matrices(self._dtype, typical_term=1 / 3)
        if self._name == "addmm":
            reach = math.sqrt(k) / 2  # As large as the products, so that a lost bias shows.
            shape = (m, n) if "full" in self._variant else (n,)
            operands["bias"] = Operand(self._dtype, shape, (-reach, reach))
        return operands | {"workspace": Operand("int8", (_WORKSPACE,), None)}

    def bind(self, tensors: Mapping[str, _core.Tensor], stream: int) -> Launch:
        a, b, out = tensors["a"], self._b(tensors), tensors[OUT]
        bias, workspace, tf32 = tensors.get("bias"), tensors["workspace"], "tf32" in self._variant
        return lambda config: _core.matmul(
            a, b, out, bias=bias, tf32=tf32, config=config, workspace=workspace, stream=stream
        )

    def reference(self, read: ReadRows, rows: Indices, columns: Indices) -> NDArray[np.float64]:
        out = super().reference(read, rows, columns)
        if self._name == "addmm":
            out += read("bias", rows if "full" in self._variant else [0])[:, columns]
        return out


class MixedMm(_Product):
    """Measured with int8 weights and a scale. The entry also serves uint8, and no scale."""

    def operands(self) -> dict[str, Operand]:
        scale = Operand(self._dtype, (self.cell.n,), _SCALES, is_weight=True)
        return self._matrices("int8", typical_term=0.5) | {"scale": scale}

    def bind(self, tensors: Mapping[str, _core.Tensor], stream: int) -> Launch:
        a, b, scale, out = tensors["a"], self._b(tensors), tensors["scale"], tensors[OUT]
        return lambda config: _core.mixed_mm(a, b, out, scale=scale, config=config, stream=stream)

    def reference(self, read: ReadRows, rows: Indices, columns: Indices) -> NDArray[np.float64]:
        out = super().reference(read, rows, columns)
        out *= read("scale", [0])[:, columns]
        return out
