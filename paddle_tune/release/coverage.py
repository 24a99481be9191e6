"""Whether a device's entries cover the cells that a model's server will look up."""

from collections.abc import Collection, Sequence
from itertools import product, starmap
from typing import NamedTuple

from paddle_tune.errors import InputError
from paddle_tune.models import Layer
from paddle_tune.models.sharding import BIASES
from paddle_tune.store.cell import Cell, Reach
from paddle_tune.tuning import plan, pretune_plan
from paddle_tune.tuning.plan import Shape
from paddle_tune.tuning.pretune_plan import Recipe, is_pretuned


class Requirement(NamedTuple):
    layers: Sequence[Layer]
    ops: Sequence[str] | None  # Names as in keys; None for those that the file has.
    rungs: Sequence[int] | None  # None for those that tuning walks by default.
    reach: Reach = Reach()  # Of pretuned ops.


class Coverage(NamedTuple):
    ops: list[str]
    required: list[Cell]
    missing: list[Cell]
    left_out: list[Layer]  # Supported layers that none of `ops` runs.
    not_required: int  # Cells of the whole ladder that are not among `required`.


def op_shapes(layers: Sequence[Layer]) -> dict[str, list[Shape]]:
    """The model's shapes under every fp8 op and variant that could serve it."""
    variants = [(-1, False, False), (-1, False, True)]
    variants += [
        (size, zeros, False) for size in plan.GROUPSIZES if size > 0 for zeros in (False, True)
    ]
    shapes = [shape for it in variants for shape in plan.model_shapes(layers, "fp8int4", *it)]
    by_op: dict[str, list[Shape]] = {}
    for shape in shapes + plan.model_shapes(layers, "grouped"):
        by_op.setdefault(_op_name(shape.op), []).append(shape)
    return by_op


def measure_coverage(held: Collection[Cell], wanted: Requirement, on_cpu: bool) -> Coverage:
    cells = _cells_by_op(held, wanted, on_cpu)
    for op in wanted.ops or ():
        if _op_name(op) not in cells:
            raise InputError(f"--op {op} runs no layer of this model; use {', '.join(cells)}")
    ops = list(dict.fromkeys(map(_op_name, wanted.ops))) if wanted.ops else _in_use(cells, held)
    required = list(dict.fromkeys(cell for op in ops for cell in cells[op]))
    kinds = {"expert" if _is_for_experts(op) else "dense" for op in ops}
    left_out = [
        layer
        for layer in plan.served_layers(wanted.layers, "grouped")
        if layer.supported and layer.kind not in kinds
    ]
    missing = [
        cell
        for cell in required
        if not any(entry in held for entry in (cell, *plan.stand_ins(cell, on_cpu)))
    ]
    whole = _cells_by_op(held, wanted._replace(rungs=None), on_cpu=False)
    not_required = {cell for op in ops for cell in whole[op]}.difference(required)
    return Coverage(ops, required, missing, left_out, len(not_required))


def _cells_by_op(
    held: Collection[Cell], wanted: Requirement, on_cpu: bool
) -> dict[str, list[Cell]]:
    by_op = op_shapes(wanted.layers)
    cells = {op: _cells(shapes, held, wanted.rungs, on_cpu) for op, shapes in by_op.items()}
    either = False, True
    for recipe in starmap(Recipe, product(pretune_plan.DTYPES, either, either, either)):
        if not recipe.problem and (own := _pretuned_cells(recipe, held, wanted, on_cpu)):
            cells[recipe.op()] = own
    return cells


def _is_for_experts(op: str) -> bool:
    return op.startswith("fp8_grouped_")


def _op_name(op: str) -> str:
    """A key's op part without its expert count or bias, which follow from the model."""
    if op.startswith("addmm."):
        return op.replace("addmm", "matmul").replace(".full", "")
    return op.partition(".")[0] if _is_for_experts(op) else op


def _cells(
    shapes: list[Shape], held: Collection[Cell], rungs: Sequence[int] | None, on_cpu: bool
) -> list[Cell]:
    if rungs is not None or not on_cpu:
        return plan.cells_of(shapes, rungs)
    # No CPU tune walks the whole ladder, so there the file says how far it was meant to go.
    tuned = {cell.m for cell in held if Shape(cell.op, cell.n, cell.k) in shapes}
    cells = []
    for shape in shapes:
        usual = plan.cells_of([shape], on_cpu=True)
        common = [cell for cell in usual if cell.m in tuned]
        cells += common or plan.cells_of([shape], sorted(tuned)) or usual
    return cells


def _pretuned_cells(
    recipe: Recipe, held: Collection[Cell], wanted: Requirement, on_cpu: bool
) -> list[Cell]:
    """All that `pretune` tunes with this recipe, and the form of bias that the file has most of."""

    def cells_with(recipe: Recipe) -> list[Cell]:
        calls = pretune_plan.model_calls(wanted.layers, recipe)
        if on_cpu and wanted.rungs is None:
            calls, _ = pretune_plan.split_for_cpu(calls)
        shapes = list(dict.fromkeys(call.shape for call in calls))
        return pretune_plan.within(_cells(shapes, held, wanted.rungs, on_cpu), calls, wanted.reach)

    has_bias = any(layer.biases != ("none",) for layer in wanted.layers)
    forms = [recipe._replace(bias=bias) for bias in BIASES if has_bias]
    return max(map(cells_with, [recipe, *forms]), key=lambda own: sum(it in held for it in own))


def _in_use(cells: dict[str, list[Cell]], held: Collection[Cell]) -> list[str]:
    """The ops that the file was tuned for. It may hold other models' entries too.

    Dense layers can run on any of several ops, so of those only the fullest counts, and any that
    was begun on every layer. The name of a pretuned op stands for its whole recipe.
    """

    def fullness(op: str) -> float:
        return sum(cell in held for cell in cells[op]) / len(cells[op])

    def begun_everywhere(op: str) -> bool:
        begun = {(cell.n, cell.k) for cell in cells[op] if cell in held}
        return all((cell.n, cell.k) in begun for cell in cells[op])

    present = {_op_name(cell.op) for cell in held}
    ops = [op for op in cells if op in present]
    dense = sorted((op for op in ops if not _is_for_experts(op)), key=fullness, reverse=True)
    used = [op for op in ops if op not in dense[1:] or begun_everywhere(op)]
    return used or [op for op in cells if not is_pretuned(op)][:1]
