"""Whether a device's entries cover the cells that a model's server will look up."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from paddle_tune.errors import InputError
from paddle_tune.models import Layer
from paddle_tune.models.variants import without_variants
from paddle_tune.store.cell import Cell, Reach
from paddle_tune.tuning import plan, registry
from paddle_tune.tuning.op import Call, Op, Shape


class Requirement(NamedTuple):
    layers: Sequence[Layer]
    ops: Sequence[str] | None  # Names as in keys; None for the checkpoint's, or else the file's.
    rungs: Sequence[int] | None  # None for those that tuning walks by default.
    reach: Reach = Reach()  # Of pretuned ops.
    fast_accum: bool = False  # Then dense layers need that variant, and experts have none.
    rounded: bool = False  # Likewise. Without it, rounded entries cover only if `ops` names them.


class Coverage(NamedTuple):
    ops: list[Op]
    required: list[Cell]
    missing: list[Cell]
    left_out: list[Layer]  # Supported layers that none of `ops` runs.
    not_required: int  # Cells of the whole ladder that are not among `required`.
    layer_names: dict[Shape, str]
    foreign: list[Op]  # Those of `ops` that run no layer as the checkpoint holds it.


def quantised_layers(layers: Sequence[Layer]) -> list[Layer]:
    """Those that a server runs, or may run, on quantised weights."""
    return [
        layer
        for layer in layers
        if layer.kind in ("dense", "expert")
        and not (layer.variant and layer.variant.format == "unquantized")
    ]


def measure_coverage(held: Collection[Cell], wanted: Requirement, on_cpu: bool) -> Coverage:
    recipes = [op for op in registry.variants() if op.recipe == op.variant]
    if wanted.fast_accum and not wanted.ops:
        recipes = [op for op in recipes if op.format != "int4" or getattr(op, "fast_accum", False)]
    if not wanted.ops:
        recipes = [op for op in recipes if op.format != "int4" or op.rounded == wanted.rounded]
    recipes.sort(key=lambda op: _is_foreign(op, wanted.layers))
    cells = {op: own for op in recipes if (own := _required(op, held, wanted, on_cpu))}
    ops = _named(wanted.ops, list(cells)) if wanted.ops else _in_use(cells, held, wanted.layers)
    required = list(dict.fromkeys(cell for op in ops for cell in cells[op]))
    missing = [
        cell
        for cell in required
        if cell not in held and not any(it in held for it in plan.stand_ins(cell, on_cpu))
    ]
    foreign = [op for op in ops if _is_foreign(op, wanted.layers)]
    left_out = [
        layer
        for layer in quantised_layers(wanted.layers)
        if layer.supported
        and not any(layer.kind in op.kinds if op in foreign else op.serves(layer) for op in ops)
    ]
    ladder = wanted._replace(rungs=None)
    whole = {cell for op in ops for cell in _required(op, held, ladder, on_cpu=False)}
    forms = [calls for op in ops for calls in _alternatives(op, wanted.layers)]
    names = {call.shape: call.layer for calls in forms for call in reversed(calls)}
    not_required = len(whole.difference(required))
    return Coverage(ops, required, missing, left_out, not_required, names, foreign)


def _is_foreign(op: Op, layers: Sequence[Layer]) -> bool:
    own_kind = [layer for layer in layers if layer.kind in op.kinds]
    return bool(own_kind) and not any(map(op.serves, own_kind))


def _alternatives(op: Op, layers: Sequence[Layer]) -> list[list[Call]]:
    """An op that is asked for against the checkpoint takes every layer of its kinds."""
    takes_all = op.format is None or _is_foreign(op, layers)
    return op.alternatives(without_variants(layers) if takes_all else layers)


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

    forms = map(cells_for, _alternatives(op, wanted.layers))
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


def _in_use(
    cells: dict[Op, list[Cell]], held: Collection[Cell], layers: Sequence[Layer]
) -> list[Op]:
    """The ops that the file was tuned for, and those that the checkpoint's 4-bit layers need."""
    stored = [it for it in layers if it.variant and it.supported]
    four_bit = plan.served_layers(stored, registry.variants("fp8int4"))
    if four_bit or any(layer.variant and layer.variant.problem for layer in layers):
        cells = {op: own for op, own in cells.items() if not _is_foreign(op, layers)}
    quantised = [op for op in cells if not op.is_pretuned]
    used = _tuned_for(cells, held)
    for layer in four_bit:
        if not any(op.serves(layer) for op in used if op in quantised):
            used += [op for op in quantised if op.serves(layer)][:1]
    return used or quantised[:1]


def _tuned_for(cells: dict[Op, list[Cell]], held: Collection[Cell]) -> list[Op]:
    """The file may hold other models' entries too.

    So of the ops that could take the same calls only the fullest counts, and any that was begun on
    every layer.
    """

    def fullness(op: Op) -> float:
        return sum(cell in held for cell in cells[op]) / len(cells[op])

    def begun_everywhere(op: Op) -> bool:
        begun = {(cell.n, cell.k) for cell in cells[op] if cell in held}
        return all((cell.n, cell.k) in begun for cell in cells[op])

    def is_fullest(op: Op) -> bool:
        return op == max((it for it in ops if it.layout == op.layout), key=fullness)

    present = {op.recipe for op in map(registry.find, {cell.op for cell in held}) if op}
    ops = [op for op in cells if op.recipe in present]
    return [op for op in ops if is_fullest(op) or begun_everywhere(op)]
