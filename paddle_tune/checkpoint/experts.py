"""One rank's share of a MoE layer's routed experts, stacked."""

import re
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from paddle_tune.checkpoint.activation import COMPUTED, Activation, activation_of
from paddle_tune.checkpoint.folder import STACKS, Checkpoint, naming, opened, suggestion
from paddle_tune.checkpoint.layouts import Matrix
from paddle_tune.checkpoint.layouts.matrix import unapplied
from paddle_tune.checkpoint.linear import check_same_input, input_order
from paddle_tune.checkpoint.packing import length
from paddle_tune.checkpoint.plain import PlainWeights, joined, padded, take_rows
from paddle_tune.checkpoint.scheme import FP8_BLOCK, Variant
from paddle_tune.checkpoint.shares import expert_share
from paddle_tune.checkpoint.structure import GATE_AND_UP
from paddle_tune.checkpoint.tensor_files import MissingShardError
from paddle_tune.checkpoint.tensors import Array
from paddle_tune.errors import InputError, excerpt
from paddle_tune.store.files import StrPath
from paddle_tune.weights.storage import of_one_dtype
from paddle_tune.weights.stored_words import StoredWords
from paddle_tune.weights.tiles import check_rank

# An expert's projections, of which the last is the down one.
_PROJECTIONS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    *((fused, "down_proj") for fused in GATE_AND_UP),
)
_COUNT_KEYS = ("num_experts", "n_routed_experts", "moe_num_experts", "num_local_experts")
_NUMBER = re.compile(r"(0|[1-9]\d{0,8})\.")
# A thread that copies no elements only runs Python, and several would fight for the GIL.
_ONE_READER = threading.Lock()

Operands = TypeVar("Operands")


@dataclass(frozen=True, eq=False)
class Experts(Generic[Operands]):
    """Experts `first` to `first + count - 1` of `total`. Both GEMMs have one variant."""

    gate_up: Operands  # N = 2I, the gate half first.
    down: Operands
    first: int
    count: int
    total: int
    activation: str  # "swiglu", gpt-oss's "swigluoai" with its u + 1, "gelu" or "gelu_tanh".
    swiglu_alpha: float  # It multiplies gate inside the sigmoid.
    swiglu_limit: float | None  # Gate is clamped from above, and up from both sides.


class ExpertsPlan(NamedTuple):
    shares: dict[int, tuple[Variant, int]]  # By I: ranks' experts may differ, as in ERNIE VL.
    experts: list[list[Matrix] | MissingShardError]  # The projections of each.
    alternates: bool  # A fused matrix's even rows are the gate's, and its odd ones the up's.
    activation: Activation


class _Found(NamedTuple):
    total: int
    projections: Callable[[int], list[Matrix]]
    family: str


def plain_experts(
    checkpoint: Checkpoint | StrPath, prefix: str, *, tp: int = 1, ep: int = 1, rank: int = 0
) -> Experts[PlainWeights]:
    """Reads the experts under a prefix such as "model.layers.3.mlp", with or without ".experts".

    Of the tp * ep ranks, `rank // tp` picks the experts and `rank % tp` their intermediate
    channels. Only the first of each tp ranks gets the down projection's bias.
    """
    return read_share(checkpoint, prefix, tp, ep, rank)


def read_share(
    checkpoint: Checkpoint | StrPath,
    prefix: str,
    tp: int,
    ep: int,
    rank: int,
    any_activation: bool = False,
    as_stored: bool = False,
) -> Experts[PlainWeights]:
    """`as_stored` allows elements that are `StoredWords`."""
    if not isinstance(prefix, str):
        raise InputError(f"prefix is {excerpt(prefix)}; give a MoE layer's name")
    check_rank("rank", rank, tp=tp, ep=ep)
    with naming(prefix):
        source = opened(checkpoint)
    plan = plan_experts(source, prefix, int(tp), int(ep), any_activation)
    count, rest = divmod(total := len(plan.experts), int(ep))
    if rest:
        raise InputError(
            f"layer {prefix}: ep={ep} does not divide its {total} experts; give a divisor"
        )
    first = int(rank // tp * count)
    own = []
    for matrices in plan.experts[first : first + count]:
        if isinstance(matrices, MissingShardError):
            raise matrices
        own.append(matrices)
    as_stored = as_stored and all(_is_whole_blocks(plan, it, int(tp)) for it in own)
    gate_up, down = _Stack(count), _Stack(count)
    with _ONE_READER if as_stored else nullcontext():
        for matrices in own:
            with naming(*(it.name for it in matrices)):
                read = _read(plan, matrices, rank % tp, as_stored)
            gate_up.add(read[0])
            down.add(read[1])
    return Experts(gate_up.whole(), down.whole(), first, count, total, *plan.activation)


def plan_experts(
    source: Checkpoint, prefix: str, tp: int, ep: int, any_activation: bool = False
) -> ExpertsPlan:
    """Makes every check that needs no weights, on every rank's experts."""
    with naming(prefix):
        found = _find(source, prefix.rstrip("."))
        activation = experts_activation(source, prefix, found.family, any_activation)
        for key in _COUNT_KEYS:
            if isinstance(stated := source.config.values.get(key), int) and stated > found.total:
                raise InputError(f"the files hold {found.total} experts, but {key} is {stated}")
    experts: list[list[Matrix] | MissingShardError] = []
    firsts: dict[int, Matrix] = {}  # Each rank's first down projection.
    for expert in range(found.total):
        try:
            matrices = found.projections(expert)
        except MissingShardError as error:
            experts.append(error)
            continue
        experts.append(matrices)
        with naming(*(it.name for it in matrices)):
            first = firsts.setdefault(expert * ep // found.total, matrices[-1])
            _check_expert(matrices, first, found.family == "gpt_oss")
    if not firsts:
        raise experts[0]  # type: ignore[misc]
    with naming(prefix):
        schemes = {it.scheme for each in experts if isinstance(each, list) for it in each}
        shares = {it.k: expert_share(schemes, it.k, tp) for it in firsts.values()}
    return ExpertsPlan(shares, experts, found.family == "gpt_oss", activation)


def experts_activation(
    source: Checkpoint, prefix: str, family: str, any_activation: bool = False
) -> Activation:
    """Raises unless we know what the experts compute."""
    source.structure.check_experts()
    activation = activation_of(source.config, family, prefix)
    if any_activation:
        return activation
    if activation.name not in COMPUTED:
        raise InputError(
            f"its activation is {excerpt(activation.name)}, and the layers compute only SwiGLU and "
            "gated GELU; give what read_experts reads to the grouped GEMMs"
        )
    return activation._replace(name=COMPUTED[activation.name])


def _find(source: Checkpoint, prefix: str) -> _Found:
    for root in f"{prefix}.experts", prefix:
        for names in _PROJECTIONS:
            if f"{root}.0.{names[0]}" in source.layers:
                return _numbered(source, root, names)
        for gate_up, down in ((f"{root}.{a}", f"{root}.{b}") for a, b in STACKS.items()):
            if gate_up in source.layers and source.is_stack(gate_up):
                return _stacked(source, root, gate_up, down)
    others = {it.partition(".experts.")[0] for it in source.layers if ".experts." in it}
    hint = suggestion(prefix, others - {prefix.removesuffix(".experts")})
    raise InputError(f"{source.folder} holds no quantised experts under this prefix{hint}")


def _numbered(source: Checkpoint, root: str, names: Sequence[str]) -> _Found:
    def projections(expert: int) -> list[Matrix]:
        matrices = []
        for name in names:
            with naming(layer := f"{root}.{expert}.{name}"):
                matrices.append(source.matrix(layer))
        for tensor in source.tensors.starting_with(f"{root}.{expert}."):
            if not any(tensor in it.claimed for it in matrices):
                with naming(f"{root}.{expert}"):
                    raise unapplied(tensor, "a gated MLP")
        return matrices

    total = 0
    for tensor in source.tensors.starting_with(f"{root}."):
        if not (number := _NUMBER.match(tensor, len(root) + 1)):
            raise unapplied(tensor, "any expert")
        total = max(total, int(number[1]) + 1)
    return _Found(total, projections, source.structure.family)


def _stacked(source: Checkpoint, root: str, gate_up: str, down: str) -> _Found:
    def projections(expert: int) -> list[Matrix]:
        matrices = []
        for name in gate_up, down:
            with naming(name):
                matrices.append(source.matrix(name, expert))
        return matrices

    for tensor in source.tensors.starting_with(f"{root}.") if root.endswith("experts") else ():
        if not tensor.startswith((gate_up.removesuffix("_weight"), down.removesuffix("_weight"))):
            raise unapplied(tensor, "any expert")
    if down not in source.layers or not source.is_stack(down):
        raise InputError(f"it has the stack {gate_up}, but none named {down}")
    counts = [source.tensors.header(source.layers[name]).shape[0] for name in (gate_up, down)]
    if counts[0] != counts[1] or not counts[0]:
        raise InputError(f"its projections have {counts[0]} and {counts[1]} experts")
    family = source.structure.family
    if source.layers[gate_up].endswith("blocks"):
        if family not in ("", "gpt_oss"):
            raise InputError(
                f"it is stored as gpt-oss's experts are, but the family is {excerpt(family)}, so "
                "the order of gate and up is unknown"
            )
        family = "gpt_oss"
    return _Found(counts[0], projections, family)


def _check_expert(matrices: list[Matrix], first: Matrix, alternates: bool) -> None:
    *inputs, down = matrices
    if any((it.n * len(inputs), it.k) != (2 * down.k, down.n) for it in inputs):
        sizes = " and ".join(f"[{it.n},{it.k}]" for it in matrices)
        raise InputError(f"they are {sizes}, but gate and up must make [2I,H], and down [H,I]")
    if (down.n, down.k) != (first.n, first.k):
        raise InputError(
            f"its down projection is [{down.n},{down.k}], but {first.name} is [{first.n},{first.k}]"
        )
    is_fused_fp8 = len(inputs) == 1 and inputs[0].scheme.format == "fp8_block"
    if is_fused_fp8 and (alternates or down.k % FP8_BLOCK):
        raise InputError("its gate and up rows share blocks of scales; store them apart")
    check_same_input(inputs)


def _is_whole_blocks(plan: ExpertsPlan, matrices: list[Matrix], tp: int) -> bool:
    """Whether the host need neither reorder nor pad a rank's share of this expert."""
    intermediate = matrices[-1].k
    is_padded = plan.shares[intermediate][1] * tp != intermediate
    return not (is_padded or plan.alternates) and all(it.has_blocks for it in matrices)


def _read(
    plan: ExpertsPlan, matrices: list[Matrix], index: int, as_stored: bool
) -> list[PlainWeights]:
    *inputs, output = matrices
    hidden, (variant, width) = slice(0, output.n), plan.shares[output.k]
    is_idle = index * width >= output.k  # Then any channels will do, with down's weights as zeros.
    start = 0 if is_idle else int(index) * width
    own = slice(start, min(start + width, output.k))
    # Gate and up give their channels in the order that down's scale groups need.
    order = input_order(output)
    read = own if order is None else slice(0, output.k)
    if len(inputs) == 2:
        halves = [it.read(read, hidden, variant, as_stored) for it in inputs]
    elif plan.alternates:
        both = inputs[0].read(slice(2 * read.start, 2 * read.stop), hidden, variant)
        halves = [take_rows(both, slice(it, None, 2)) for it in (0, 1)]
    else:
        ranges = (slice(it + read.start, it + read.stop) for it in (0, output.k))
        halves = [inputs[0].read(it, hidden, variant, as_stored) for it in ranges]
    if order is not None:
        halves = [take_rows(it, order[own]) for it in halves]
    gate_up = replace(
        joined([padded(it, width, it.k) for it in halves]),
        pre_quant_scale=inputs[0].vector(".pre_quant_scale"),
        input_columns=input_order(inputs[0]),
    )
    down = output.read(hidden, own, variant, as_stored)
    down = padded(down, down.n, width, slice(0, 0 if is_idle else length(own)))
    if (smoothing := output.vector(".pre_quant_scale")) is not None:
        smoothing = smoothing[own if order is None else order[own]]
        smoothing = np.pad(smoothing, (0, width - length(own)))
    return [gate_up, replace(down, bias=None if index else down.bias, pre_quant_scale=smoothing)]


class _Stack:
    """Takes experts one at a time, so that no expert's elements are held twice for long."""

    def __init__(self, count: int) -> None:
        self._count, self._elements = count, np.empty(0)
        self._experts: list[PlainWeights] = []

    def add(self, expert: PlainWeights) -> None:
        if isinstance(expert.elements, StoredWords):  # Then so are the others'.
            self._experts.append(expert)
            return
        if not self._experts:
            self._elements = np.empty((self._count, *expert.elements.shape), expert.elements.dtype)
        self._elements.view(np.uint8)[len(self._experts)] = expert.elements.view(np.uint8)
        self._experts.append(replace(expert, elements=self._elements))

    def whole(self) -> PlainWeights:
        first = self._experts[0]
        elements: Any = first.elements
        if isinstance(elements, StoredWords):
            each = [it.elements for it in self._experts]
            elements = StoredWords.joined(each, (self._count, *elements.shape))
        # If calibration missed an expert, x gets a scale for each token.
        is_static = all(it.x_scale is not None for it in self._experts)
        return replace(
            first,
            elements=elements,
            scales=np.stack(of_one_dtype([it.scales for it in self._experts])),
            zero_points=self._stacked("zero_points"),
            channel_scale=self._stacked("channel_scale"),
            x_scale=self._stacked("x_scale") if is_static else None,
            bias=self._stacked("bias", np.zeros_like),
            pre_quant_scale=self._stacked("pre_quant_scale", np.ones_like),
            input_columns=self._stacked("input_columns", np.sort),
        )

    def _stacked(self, field: str, neutral: Callable[[Array], Array] = np.copy) -> Array | None:
        """`neutral` makes one for an expert that has none, from another's."""
        arrays = [getattr(it, field) for it in self._experts]
        if (sample := next((it for it in arrays if it is not None), None)) is None:
            return None
        return np.stack(of_one_dtype([neutral(sample) if it is None else it for it in arrays]))
