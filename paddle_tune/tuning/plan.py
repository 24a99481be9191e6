"""Which cells to tune: from ops and a model's layers to shapes, and from shapes to cells."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from paddle_tune import _core
from paddle_tune.errors import InputError
from paddle_tune.models import Layer
from paddle_tune.store.cell import Cell, Reach
from paddle_tune.tuning import registry
from paddle_tune.tuning.op import Call, Op, Shape

# By default the CPU walks only the rungs that take it moments.
_CPU_LARGEST_M, _CPU_MOST_FLOPS = 128, 2.5e8
_CPU_LEAST_M = 4  # Fewer rows are no quicker: the time goes into reading the weights.


def served_layers(layers: Iterable[Layer], ops: Sequence[Op]) -> list[Layer]:
    return [layer for layer in layers if any(op.serves(layer) for op in ops)]


def model_shapes(layers: Sequence[Layer], ops: Iterable[Op]) -> list[Shape]:
    return checked(call.shape for op in ops for call in op.calls(layers))


def checked(shapes: Iterable[Shape]) -> list[Shape]:
    """Without repeats. Raises InputError for one that its op cannot take."""
    unique = list(dict.fromkeys(shapes))
    for shape in unique:
        if reason := _core.why_unsupported(*shape):
            raise InputError(reason)
    return unique


def cells_of(
    shapes: Iterable[Shape], rungs: Sequence[int] | None = None, on_cpu: bool = False
) -> list[Cell]:
    """Each shape at the given rungs, or by default at all that its op meets in practice."""
    return [
        Cell(shape.op, m, shape.n, shape.k)
        for shape in shapes
        for m in (_default_rungs(shape, on_cpu) if rungs is None else rungs)
    ]


def within(cells: Iterable[Cell], calls: Sequence[Call], reach: Reach) -> list[Cell]:
    """Those cells of the calls' shapes that a server of this reach looks up."""
    ends: dict[Shape, int] = {}
    for call in calls:
        end = _core.bucket(reach.requests if call.per_request else reach.tokens)
        ends[call.shape] = max(end, ends.get(call.shape, 0))
    return [cell for cell in cells if cell.m <= ends[Shape(cell.op, cell.n, cell.k)]]


def stand_ins(cell: Cell, on_cpu: bool) -> list[Cell]:
    """The entries that a call tries, in order, if its cell has none. See csrc/core/table.cc."""
    last = registry.parse(cell.op).last_rung
    if cell.m <= last:
        return []
    lowest = _core.lowest_stand_in(*cell, _core.CPU) if on_cpu else last
    rungs = [m for m in reversed(_core.LADDER) if lowest <= m < cell.m]
    return [cell._replace(m=m) for m in rungs]


def split_for_cpu(calls: Sequence[Call]) -> tuple[list[Call], list[Call]]:
    """The calls that `pretune` tunes on a CPU, and those that would take it many seconds each."""
    slow = [call for call in calls if not _is_quick_on_cpu(call.shape, _CPU_LEAST_M)]
    return [call for call in calls if call not in slow], slow


def _is_quick_on_cpu(shape: Shape, m: int) -> bool:
    flops = registry.describe(Cell(shape.op, m, shape.n, shape.k)).flops
    return m <= _CPU_LARGEST_M and flops <= _CPU_MOST_FLOPS


def _default_rungs(shape: Shape, on_cpu: bool) -> list[int]:
    largest = registry.parse(shape.op).largest_usual_m
    first, *others = _core.LADDER
    return [
        first,
        *takewhile(lambda m: _is_quick_on_cpu(shape, m) if on_cpu else m <= largest, others),
    ]
