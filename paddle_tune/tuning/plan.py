"""Which cells to tune: from sizes or a model's layers to shapes, and from shapes to cells."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from paddle_tune import _core
from paddle_tune.errors import InputError, excerpt
from paddle_tune.models import Layer
from paddle_tune.store.cell import LADDER, Cell
from paddle_tune.tuning.workloads import describe

GROUPSIZES = (-1, 0, 32, 64, 128)
LAYOUTS: tuple["_core._Layout", ...] = ("dense", "contiguous", "masked")

# By default the CPU walks only the rungs that take it moments.
_CPU_LARGEST_M, _CPU_MOST_FLOPS = 128, 2.5e8


class Shape(NamedTuple):
    op: str
    n: int
    k: int


def fp8int4_op(groupsize: int = -1, zero_points: bool = False, fast_accum: bool = False) -> str:
    if groupsize not in GROUPSIZES:
        raise InputError(f"groupsize is {groupsize}; use 32, 64, 128, or -1 for per channel")
    if zero_points and groupsize <= 0:
        raise InputError("zero points need groups; give a groupsize of 32, 64 or 128")
    if fast_accum and groupsize > 0:
        raise InputError(f"fast accumulation is only per channel, not with groupsize {groupsize}")
    return _core.fp8int4_op(groupsize, zero_points, fast_accum)


def is_fp8int4(op: str) -> bool:
    return op.partition(".")[0] == _core.fp8int4_op()


def checked(shapes: Iterable[Shape]) -> list[Shape]:
    """Without repeats. Raises InputError for one that its op cannot take."""
    unique = list(dict.fromkeys(shapes))
    for shape in unique:
        if reason := _core.why_unsupported(*shape):
            raise InputError(reason)
    return unique


def served_layers(
    layers: Iterable[Layer], family: str, layouts: Sequence[str] | None = None
) -> list[Layer]:
    """The layers that a family of ops runs. Routers and the LM head stay in 16 bits."""
    if family not in ("fp8int4", "grouped"):
        raise InputError(f"the op is {excerpt(family)}; use fp8int4 or grouped")
    wanted = ["dense"] if family == "fp8int4" else layouts or LAYOUTS
    kinds = {"dense" if layout == "dense" else "expert" for layout in wanted}
    return [layer for layer in layers if layer.kind in kinds]


def model_shapes(
    layers: Iterable[Layer],
    family: str,
    groupsize: int = -1,
    zero_points: bool = False,
    fast_accum: bool = False,
    layouts: Sequence[str] | None = None,
) -> list[Shape]:
    """What the `fp8int4` or the `grouped` command tunes of a model's supported layers."""
    shapes = []
    for layer in served_layers(layers, family, layouts):
        if family == "fp8int4":
            ops = [fp8int4_op(groupsize, zero_points, fast_accum)]
        else:
            ops = [
                _core.fp8_block_op(layout, layer.experts or 1)
                for layout in LAYOUTS
                if layout in (layouts or LAYOUTS) and (layout == "dense") == (layer.kind == "dense")
            ]
        shapes += [Shape(op, layer.n, layer.k) for op in ops if layer.supported]
    return checked(shapes)


def cells_of(
    shapes: Iterable[Shape], rungs: Sequence[int] | None = None, on_cpu: bool = False
) -> list[Cell]:
    """Each shape at the given rungs, or by default at all that its op meets in practice."""
    return [
        Cell(shape.op, m, shape.n, shape.k)
        for shape in shapes
        for m in (_default_rungs(shape, on_cpu) if rungs is None else rungs)
    ]


def stand_ins(cell: Cell, on_cpu: bool) -> list[Cell]:
    """The entries that a call tries, in order, if its cell has none. See csrc/core/table.cc."""
    last = _core.last_rung(*cell, _core.CPU)
    rungs = [m for m in reversed(LADDER) if m < cell.m and (on_cpu or m >= last)]
    return [cell._replace(m=m) for m in rungs] if cell.m > last else []


def is_quick_on_cpu(shape: Shape, m: int) -> bool:
    flops = describe(Cell(shape.op, m, shape.n, shape.k)).flops
    return m <= _CPU_LARGEST_M and flops <= _CPU_MOST_FLOPS


def _default_rungs(shape: Shape, on_cpu: bool) -> list[int]:
    def worthwhile(m: int) -> bool:
        if on_cpu:
            return is_quick_on_cpu(shape, m)
        return m <= describe(Cell(shape.op, m, shape.n, shape.k)).largest_usual_m

    return [LADDER[0], *takewhile(worthwhile, LADDER[1:])]
