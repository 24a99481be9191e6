"""The block-scaled fp8 GEMM in each layout, with skewed routing and some empty experts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paddle_tune import _core
from paddle_tune.models.sharding import Kind
from paddle_tune.store.cell import Cell
from paddle_tune.tuning.op import Experts, Op
from paddle_tune.tuning.workloads.numbers import E4M3, ERROR_BOUNDS
from paddle_tune.tuning.workloads.protocol import (
    OUT,
    CoreWorkload,
    Indices,
    Operand,
    ReadRows,
)
from paddle_tune.tuning.workloads.routing import READ_SHARE, Rows, kinds_of

_SCALE_BLOCK = 128  # The side of a square of weights that shares a scale.
_ROW_ALIGNMENT = 128  # Of each expert in the contiguous layout.
_SCALES = (0.01, 0.03)
_LARGEST_USUAL_ROWS = 2**19  # Of all experts together.
# FastDeploy gives this hint at every decode step, when an expert really has a few rows.
_DECODE_HINT, _DECODE_ROWS = 128, 16
# Timed calls take these routings in turn, as shapes of a gamma distribution: from skewed to even. A
# winner of just one owes much to how its tiles happen to fill the card, and can be 30% slower on
# the next.
_EVENNESS = (2, 10**12, 4, 16)


@dataclass(frozen=True)
class Fp8BlockOp(Op):
    command, format = "grouped", "fp8_block"

    layout: Literal["dense", "contiguous", "masked", "offsets"] = "dense"
    experts: Experts = 1

    @property
    def name(self) -> str:
        return _core.fp8_block_op(self.layout, self.experts)

    def workload(self, cell: Cell, dtype: str) -> "Dense":
        layouts = {"dense": Dense, "contiguous": Contiguous, "masked": Masked, "offsets": Offsets}
        return layouts[self.layout](cell, dtype)

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return kinds_of(self.layout)

    @property
    def largest_usual_m(self) -> int:
        if self.layout != "contiguous":
            return self.last_rung
        return max(_LARGEST_USUAL_ROWS // self.experts, 2 * _ROW_ALIGNMENT)


def skewed_counts(rows: int, experts: int, evenness: int = _EVENNESS[0]) -> list[int]:
    """Rows for each expert. By default one gets a few times the mean, and an eighth get none."""
    chance = np.random.default_rng([experts, evenness])
    shares = chance.gamma(evenness, size=experts)
    shares[: (experts + 2 * evenness) // (4 * evenness)] = 0
    chance.shuffle(shares)
    ends = np.rint(shares.cumsum() / shares.sum() * rows).astype(np.int64)
    return [int(count) for count in np.diff(ends, prepend=0)]


def _routing(arrays: Iterable[ArrayLike]) -> Operand:
    first, *others = (np.asarray(array, np.int32) for array in arrays)
    alternatives = tuple(array.tobytes() for array in others)
    return Operand("int32", first.shape, first.tobytes(), alternatives=alternatives)


class Dense(CoreWorkload):
    """The grouped layouts differ from it in where each expert's rows lie."""

    function = "fp8_gemm"

    tolerance = ERROR_BOUNDS["bfloat16"]

    def __init__(self, cell: Cell, dtype: str) -> None:
        """The output is bfloat16, whatever the dtype."""
        super().__init__(cell)
        self._experts = Fp8BlockOp.of(cell).experts
        self._n_scales, self._k_scales = -(-cell.n // _SCALE_BLOCK), -(-cell.k // _SCALE_BLOCK)

    @cached_property
    def _spans(self) -> list[range]:
        """Each expert's rows of the output, seen as a matrix."""
        return [range(self.cell.m)]

    def _row_shape(self) -> tuple[int, ...]:
        return (self.cell.m,)

    def _expert_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def flops(self) -> float:
        return 2.0 * sum(map(len, self._spans)) * self.cell.n * self.cell.k

    @property
    def bytes(self) -> float:
        n, k, live = self.cell.n, self.cell.k, self.live_rows()
        return len(live) * n * k + sum(map(len, live)) * (k + 4 * self._k_scales + 2 * n)

    def live_rows(self) -> list[range]:
        return [span for span in self._spans if span]

    def operands(self) -> dict[str, Operand]:
        rows, experts, n, k = self._row_shape(), self._expert_shape(), self.cell.n, self.cell.k
        blocks = self._n_scales, self._k_scales
        return {
            "rhs": Operand(E4M3, (*experts, n, k), is_weight=True),
            "rhs_scales": Operand("float32", (*experts, *blocks), _SCALES, is_weight=True),
            "lhs": Operand(E4M3, (*rows, k)),
            # Column-major with its rows rounded up to 4, as servers pass it.
            "lhs_scales": Operand(
                "float32", (*rows[:-1], self._k_scales, -(-rows[-1] // 4) * 4), _SCALES
            ),
            OUT: Operand("bfloat16", (*rows, n), None),
        }

    def arguments(self, tensors: Mapping[str, _core.Tensor]) -> Mapping[str, object]:
        stored, rows = tensors["lhs_scales"], self._row_shape()
        strides = (*stored.strides[:-2], 1, stored.shape[-1])
        shape = (*rows, self._k_scales)
        scales = _core.Tensor(stored.pointer, stored.dtype, shape, strides, stored.device)
        return {**tensors, "lhs_scales": scales}

    def reference(self, read: ReadRows, rows: Indices, columns: Indices) -> NDArray[np.float64]:
        experts = np.array(
            [next(e for e, s in enumerate(self._spans) if int(r) in s) for r in rows]
        )
        lhs = read("lhs", rows) * self._along_k(self._lhs_scales(read, rows))
        out = np.empty((len(rows), len(columns)))
        for expert in np.unique(experts):
            scales = read("rhs_scales", [expert], self._n_scales * self._k_scales)
            scales = scales.reshape(self._n_scales, -1)[columns // _SCALE_BLOCK]
            rhs = read("rhs", expert * self.cell.n + columns) * self._along_k(scales)
            out[experts == expert] = lhs[experts == expert] @ rhs.T
        return out

    def _lhs_scales(self, read: ReadRows, rows: Indices) -> NDArray[np.float32]:
        padded_rows = self.operands()["lhs_scales"].shape[-1]
        matrix, row = np.divmod(rows[:, None], self._row_shape()[-1])
        elements = (matrix * self._k_scales + np.arange(self._k_scales)) * padded_rows + row
        return read("lhs_scales", elements.ravel(), 1).reshape(elements.shape)

    def _along_k(self, scales: NDArray[np.float32]) -> NDArray[np.float64]:
        return scales.astype(np.float64).repeat(_SCALE_BLOCK, axis=1)[:, : self.cell.k]


class Contiguous(Dense):
    """M is the rows of lhs, padding included, over the number of experts."""

    function = "fp8_grouped_gemm_contiguous"

    @cached_property
    def _spans(self) -> list[range]:
        return self._spans_at(_EVENNESS[0])

    def _spans_at(self, evenness: int) -> list[range]:
        m, (total,) = self.cell.m, self._row_shape()
        tokens = max(m - _ROW_ALIGNMENT // 2, -(-m // 8)) * self._experts  # The rest is padding.
        spans, start = [], 0
        for count in skewed_counts(tokens, self._experts, evenness):
            spans.append(range(total)[start : start + count])
            start += -(-count // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        return spans

    def _row_shape(self) -> tuple[int, ...]:
        return (self.cell.m * self._experts,)

    def _expert_shape(self) -> tuple[int, ...]:
        return (self._experts,)

    @cached_property
    def _m_indices(self) -> Operand:
        indices = np.full((len(_EVENNESS), *self._row_shape()), -1, np.int32)
        for routing, evenness in zip(indices, _EVENNESS, strict=True):
            for expert, span in enumerate(self._spans_at(evenness)):
                routing[span.start : span.stop] = expert
        return _routing(indices)

    def operands(self) -> dict[str, Operand]:
        return super().operands() | {"m_indices": self._m_indices}


class Masked(Dense):
    """M is the caller's hint, expected_m."""

    function = "fp8_grouped_gemm_masked"

    @cached_property
    def _counts(self) -> list[list[int]]:
        mean = _DECODE_ROWS if self.cell.m == _DECODE_HINT else self.cell.m
        return [skewed_counts(mean * self._experts, self._experts, each) for each in _EVENNESS]

    @cached_property
    def _spans(self) -> list[range]:
        room = self._row_shape()[-1]
        return [range(e * room, e * room + count) for e, count in enumerate(self._counts[0])]

    def _row_shape(self) -> tuple[int, ...]:
        return self._experts, max(self.cell.m, *map(max, self._counts))

    def _expert_shape(self) -> tuple[int, ...]:
        return (self._experts,)

    def operands(self) -> dict[str, Operand]:
        return super().operands() | {"masked_m": _routing(self._counts)}

    def arguments(self, tensors: Mapping[str, _core.Tensor]) -> Mapping[str, object]:
        return {**super().arguments(tensors), "expected_m": self.cell.m}


class Offsets(Dense):
    """Rows are sorted by expert and unpadded, as `moe` has them. M is `offsets_key_m`."""

    function = "fp8_grouped_gemm_offsets"

    @cached_property
    def _rows(self) -> Rows:
        return Rows("offsets", self.cell.m, self._experts)

    @cached_property
    def _spans(self) -> list[range]:
        return self._rows.spans

    def _row_shape(self) -> tuple[int, ...]:
        return self._rows.shape

    def _expert_shape(self) -> tuple[int, ...]:
        return (self._experts,)

    def operands(self) -> dict[str, Operand]:
        operands = super().operands() | self._rows.routing
        return operands | {
            "rhs": replace(operands["rhs"], read_share=READ_SHARE),
            # Row-major, as `moe` makes them.
            "lhs_scales": Operand("float32", (self._rows.count, self._k_scales), _SCALES),
        }

    def arguments(self, tensors: Mapping[str, _core.Tensor]) -> Mapping[str, object]:
        return tensors

    def _lhs_scales(self, read: ReadRows, rows: Indices) -> NDArray[np.float32]:
        return read("lhs_scales", rows)
