"""Whether a device's entries cover the cells that a model's server will look up."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from paddle_tune.errors import InputError
from paddle_tune.models import Layer
from paddle_tune.store.cell import Cell, Reach
from paddle_tune.tuning import plan, registry
from paddle_tune.tuning.op import Call, Op, Shape


class Requirement(NamedTuple):
    layers: Sequence[Layer]
    ops: Sequence[str] | None  # Names as in keys; None for those that the file has.
    rungs: Sequence[int] | None  # None for those that tuning walks by default.
    reach: Reach = Reach()  # Of pretuned ops.


class Coverage(NamedTuple):
    ops: list[Op]
    required: list[Cell]
    missing: list[Cell]
    left_out: list[Layer]  # Supported layers that none of `ops` runs.
    not_required: int  # Cells of the whole ladder that are not among `required`.
    layer_names: dict[Shape, str]


def quantised_layers(layers: Sequence[Layer]) -> list[Layer]:
    return plan.served_layers(layers, [op for op in registry.variants() if not op.is_pretuned])


def measure_coverage(held: Collection[Cell], wanted: Requirement, on_cpu: bool) -> Coverage:
    recipes = [op for op in registry.variants() if op.recipe == op.variant]
    cells = {op: own for op in recipes if (own := _required(op, held, wanted, on_cpu))}
    ops = _named(wanted.ops, list(cells)) if wanted.ops else _in_use(cells, held)
    required = list(dict.fromkeys(cell for op in ops for cell in cells[op]))
    missing = [
        cell
        for cell in required
        if cell not in held and not any(it in held for it in plan.stand_ins(cell, on_cpu))
    ]
    served = plan.served_layers(wanted.layers, ops)
    left_out = [it for it in quantised_layers(wanted.layers) if it.supported and it not in served]
    ladder = wanted._replace(rungs=None)
    whole = {cell for op in ops for cell in _required(op, held, ladder, on_cpu=False)}
    forms = [calls for op in ops for calls in op.alternatives(wanted.layers)]
    names = {call.shape: call.layer for calls in forms for call in reversed(calls)}
    return Coverage(ops, required, missing, left_out, len(whole.difference(required)), names)


def _recipe(name: str) -> str | None:
    op = registry.find_variant(name)
    return op.recipe if op else None


def _named(names: Sequence[str], ops: Sequence[Op]) -> list[Op]:
    by_recipe = {op.recipe: op for op in ops}
    for name in names:
        if _recipe(name) not in by_recipe:
            raise InputError(f"--op {name} runs no layer of this model; use {', '.join(by_recipe)}")
    return list(dict.fromkeys(by_recipe[str(_recipe(name))] for name in names))


def _required(op: Op, held: Collection[Cell], wanted: Requirement, on_cpu: bool) -> list[Cell]:
    """All that its command tunes with this op, in the form that the file has most of."""

    def cells_for(calls: list[Call]) -> list[Cell]:
        if op.is_pretuned and on_cpu and wanted.rungs is None:
            calls, _ = plan.split_for_cpu(calls)
        shapes = list(dict.fromkeys(call.shape for call in calls))
        cells = _cells(shapes, held, wanted.rungs, on_cpu)
        return plan.within(cells, calls, wanted.reach) if op.is_pretuned else cells

    forms = map(cells_for, op.alternatives(wanted.layers))
    return max(forms, key=lambda cells: sum(cell in held for cell in cells))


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


def _in_use(cells: dict[Op, list[Cell]], held: Collection[Cell]) -> list[Op]:
    """The ops that the file was tuned for. It may hold other models' entries too.

    Dense layers can run on any of several ops, so of those only the fullest counts, and any that
    was begun on every layer.
    """

    def fullness(op: Op) -> float:
        return sum(cell in held for cell in cells[op]) / len(cells[op])

    def begun_everywhere(op: Op) -> bool:
        begun = {(cell.n, cell.k) for cell in cells[op] if cell in held}
        return all((cell.n, cell.k) in begun for cell in cells[op])

    present = {op.recipe for op in map(registry.find, {cell.op for cell in held}) if op}
    ops = [op for op in cells if op.recipe in present]
    dense = sorted((op for op in ops if "dense" in op.kinds), key=fullness, reverse=True)
    used = [op for op in ops if op not in dense[1:] or begun_everywhere(op)]
    return used or [op for op in cells if not op.is_pretuned][:1]
