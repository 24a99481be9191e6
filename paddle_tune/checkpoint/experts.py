"""One rank's share of a MoE layer's routed experts, stacked."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from paddle_tune.checkpoint.activation import activation_of
from paddle_tune.checkpoint.folder import Checkpoint, naming, opened, suggestion
from paddle_tune.checkpoint.layouts import Matrix
from paddle_tune.checkpoint.layouts.floats import StackedMxfp4
from paddle_tune.checkpoint.linear import GATE_AND_UP, column_parallel, row_parallel
from paddle_tune.checkpoint.packing import check_rank
from paddle_tune.checkpoint.tensors import Array
from paddle_tune.checkpoint.weights import Weights, describe, fuse
from paddle_tune.errors import InputError, excerpt
from paddle_tune.store.files import StrPath

# An expert's projections, of which the last is the down one.
_PROJECTIONS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    *((fused, "down_proj") for fused in GATE_AND_UP),
)
_STACKS = (("gate_up_proj", "down_proj"), ("mlp1_weight", "mlp2_weight"))
_ARRAYS = ("weight", "scale", "zero_points", "bias", "x_scale", "pre_quant_scale")
_COUNT_KEYS = ("num_experts", "n_routed_experts", "moe_num_experts", "num_local_experts")

# The number of experts, and what gives each one's projections.
_Found = tuple[int, Callable[[int], list[Matrix]]]


@dataclass(frozen=True, eq=False)
class Experts:
    """Experts `first` to `first + count - 1` of `total`. Both GEMMs have one variant."""

    gate_up: Weights  # N = 2I, the gate half first.
    down: Weights
    first: int
    count: int
    total: int
    activation: str  # "swiglu", gpt-oss's "swigluoai" with its u + 1, or one that `moe` lacks.
    swiglu_alpha: float  # It multiplies gate inside the sigmoid.
    swiglu_limit: float | None  # Gate is clamped from above, and up from both sides.


def read_experts(
    checkpoint: Checkpoint | StrPath, prefix: str, *, tp: int = 1, ep: int = 1, rank: int = 0
) -> Experts:
    """Reads the experts under a prefix such as "model.layers.3.mlp", with or without ".experts".

    Of the tp * ep ranks, `rank // tp` picks the experts and `rank % tp` their intermediate
    channels. Only the first of each tp ranks gets the down projection's bias.
    """
    if not isinstance(prefix, str):
        raise InputError(f"prefix is {excerpt(prefix)}; give a MoE layer's name")
    check_rank("rank", rank, tp=tp, ep=ep)
    with naming(prefix):
        source = opened(checkpoint)
        total, projections = _find(source, prefix.rstrip("."))
        for key in _COUNT_KEYS:
            if isinstance(stated := source.config.values.get(key), int) and stated > total:
                raise InputError(f"the files hold {total} experts, but {key} is {stated}")
        if total % ep:
            raise InputError(f"ep={ep} does not divide its {total} experts; give a divisor")
    count = total // ep
    first = rank // tp * count
    # All are found before the stacks are allocated, since one stray name can inflate the count.
    experts = [projections(expert) for expert in range(first, first + count)]
    gate_up, down = _Stack(count), _Stack(count)
    for matrices in experts:
        *inputs, output = matrices
        with naming(output.name):
            down_share = row_parallel(output, tp, rank % tp)
            down.add(down_share)
        parts = []
        for matrix in inputs:
            with naming(matrix.name):
                parts += column_parallel(matrix, tp, rank % tp, down_share.k if tp > 1 else 0)
        with naming(*dict.fromkeys(matrix.name for matrix in matrices)):
            gate_up.add(_checked(fuse(parts), down_share))
    with naming(prefix):
        activation = activation_of(source.config, prefix, isinstance(output, StackedMxfp4))
    return Experts(gate_up.whole(), down.whole(), first, count, total, *activation)


def _find(source: Checkpoint, prefix: str) -> _Found:
    for root in f"{prefix}.experts", prefix:
        for names in _PROJECTIONS:
            if f"{root}.0.{names[0]}" in source.layers:
                return _numbered(source, root, names)
        for gate_up, down in ((f"{root}.{a}", f"{root}.{b}") for a, b in _STACKS):
            if source.is_stack(gate_up):
                return _stacked(source, gate_up, down)
            if root.endswith(".experts") and gate_up in source.layers:
                source.matrix(gate_up)  # Says why it is of no use.
    others = {it.partition(".experts.")[0] for it in source.layers if ".experts." in it}
    hint = suggestion(prefix, others - {prefix.removesuffix(".experts")})
    raise InputError(f"{source.folder} holds no quantised experts under this prefix{hint}")


def _numbered(source: Checkpoint, root: str, names: tuple[str, ...]) -> _Found:
    def matrix(name: str) -> Matrix:
        with naming(name):
            return source.matrix(name)

    numbered = re.compile(rf"{re.escape(root)}\.(\d{{1,9}})\.")
    total = 1 + max(int(it[1]) for it in map(numbered.match, source.layers) if it)
    return total, lambda expert: [matrix(f"{root}.{expert}.{name}") for name in names]


def _stacked(source: Checkpoint, gate_up: str, down: str) -> _Found:
    counts = [StackedMxfp4(source.tensors, name).count for name in (gate_up, down)]
    if counts[0] != counts[1]:
        raise InputError(f"its projections have {counts[0]} and {counts[1]} experts")
    parts = (gate_up, 0), (gate_up, 1), (down, None)
    return counts[0], lambda expert: [
        StackedMxfp4(source.tensors, name, expert, phase) for name, phase in parts
    ]


def _checked(gate_up: Weights, down: Weights) -> Weights:
    if (gate_up.variant, gate_up.n, gate_up.k) != (down.variant, 2 * down.k, down.n):
        raise InputError(
            f"gate and up are {describe(gate_up)}, but down is {describe(down)}; "
            "they must be [2I,H] and [H,I], and quantised alike"
        )
    return gate_up


def _dtype_name(array: Array | None) -> str | None:
    return None if array is None else array.dtype.name


class _Stack:
    """Takes experts one at a time, so that none is held twice for long."""

    def __init__(self, count: int) -> None:
        self._count, self._filled = count, 0
        self._first: Weights | None = None
        self._arrays: dict[str, Array] = {}

    def add(self, expert: Weights) -> None:
        first = self._first = self._first or expert
        if describe(expert) != describe(first):
            raise InputError(
                f"it is {describe(expert)}, unlike this rank's first expert, {describe(first)}"
            )
        for field in _ARRAYS:
            array, stack = getattr(expert, field), self._arrays.get(field)
            if array is not None and not self._filled:
                stack = self._arrays[field] = np.empty((self._count, *array.shape), array.dtype)
            if field == "x_scale" and (array is None or stack is None):
                self._arrays.pop(field, None)  # Calibration missed an expert, so x is dynamic.
            elif _dtype_name(array) != _dtype_name(stack):
                raise InputError(f"its {field} is not stored like this rank's first expert's")
            elif stack is not None:
                stack[self._filled] = array
        self._filled += 1

    def whole(self) -> Weights:
        assert self._first is not None
        return replace(self._first, **{field: self._arrays.get(field) for field in _ARRAYS})  # type: ignore[arg-type]
