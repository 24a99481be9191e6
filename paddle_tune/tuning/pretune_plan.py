"""Which cells `pretune` tunes: a model's layers under matmul, addmm, mixed_mm and gather_rows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from paddle_tune import _core
from paddle_tune.errors import InputError
from paddle_tune.models import Layer
from paddle_tune.models.sharding import Bias
from paddle_tune.store.cell import Cell, Reach, bucket
from paddle_tune.tuning import plan
from paddle_tune.tuning.plan import Shape
from paddle_tune.tuning.workloads.gather_rows import INDEX_DTYPES
from paddle_tune.tuning.workloads.numbers import STORAGE

DTYPES = ("bfloat16", "float16", "float32")
EMBEDDING = "embedding"

_CPU_LEAST_M = 4  # Fewer rows are no quicker: the time goes into reading the weights.


class Recipe(NamedTuple):
    """How a server holds and runs a model's layers."""

    dtype: str = "bfloat16"
    transposed: bool = False  # Weights are [N,K].
    int8: bool = False  # The weights of dense layers, but not of routers and the LM head.
    tf32: bool = False
    bias: Bias | None = None  # For the layers that have one, in place of the model's own form.

    @property
    def problem(self) -> str:
        if self.tf32 and self.dtype != "float32":
            return f"TF32 rounds float32 operands, not {self.dtype}; add --dtype float32"
        if self.int8 and self.dtype == "float32":
            return "int8 weights take 16-bit activations; use --dtype bfloat16 or float16"
        return ""

    def op(self, bias: Bias = "none", dense: bool = True) -> str:
        if self.int8 and dense:
            return _core.mixed_mm_op(self.dtype, self.transposed)
        form = bias if bias == "none" else self.bias or bias
        return _core.matmul_op(self.dtype, self.transposed, form, self.tf32)


class Call(NamedTuple):
    layer: str
    shape: Shape
    per_request: bool = False  # It has a row for each request, not for each token.


def is_pretuned(op: str) -> bool:
    return op.partition(".")[0] in ("matmul", "addmm", "mixed_mm", "gather_rows")


def model_calls(layers: Iterable[Layer], recipe: Recipe) -> list[Call]:
    """Leaves out routed experts, and the layers that int8 weights do not fit."""
    if recipe.problem:
        raise InputError(recipe.problem)
    calls = []
    for layer in layers:
        dense, logits = layer.kind == "dense", layer.kind == "lm_head"
        if layer.kind == "expert" or (recipe.int8 and dense and not layer.supported):
            continue
        for bias in layer.biases:
            calls.append(Call(layer.name, Shape(recipe.op(bias, dense), layer.n, layer.k), logits))
        if logits:  # The embedding has its width.
            row = layer.k * STORAGE[recipe.dtype].itemsize
            calls += [Call(EMBEDDING, Shape(_core.gather_rows_op(i), row, 1)) for i in INDEX_DTYPES]
    return calls


def split_for_cpu(calls: Sequence[Call]) -> tuple[list[Call], list[Call]]:
    """The calls that the CPU tunes by default, and those that would take it many seconds each."""
    slow = [call for call in calls if not plan.is_quick_on_cpu(call.shape, _CPU_LEAST_M)]
    return [call for call in calls if call not in slow], slow


def within(cells: Iterable[Cell], calls: Sequence[Call], reach: Reach) -> list[Cell]:
    """Those cells of the calls' shapes that the ladder reaches."""
    ends: dict[Shape, int] = {}
    for call in calls:
        end = bucket(reach.requests if call.per_request else reach.tokens)
        ends[call.shape] = max(end, ends.get(call.shape, 0))
    return [cell for cell in cells if cell.m <= ends[Shape(cell.op, cell.n, cell.k)]]
