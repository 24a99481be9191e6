"""Which keys to tune: from ops and a model's layers to shapes, and from shapes to keys."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from paddle_tune import _core
from paddle_tune.errors import InputError
from paddle_tune.models import Layer
from paddle_tune.store.tuning_key import Reach, TuningKey
from paddle_tune.tuning import registry
from paddle_tune.tuning.op import Call, Op, Shape

# By default the CPU walks only the bucket limits that take it moments.
_CPU_LARGEST_M, _CPU_MOST_FLOPS = 128, 2.5e8
_CPU_LEAST_M = 4  # Fewer rows are no quicker: the time goes into reading the weights.


def first_m_of_bucket(limit: int) -> int:
    return max((it for it in _core.LADDER if it < limit), default=0) + 1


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


def keys_of(
    shapes: Iterable[Shape], buckets: Sequence[int] | None = None, on_cpu: bool = False
) -> list[TuningKey]:
    """Each shape at the given bucket limits, or by default at all that its op meets in practice."""
    return [
        TuningKey(shape.op, m, shape.n, shape.k)
        for shape in shapes
        for m in (_default_buckets(shape, on_cpu) if buckets is None else buckets)
    ]


def around_misses(
    missed: Sequence[TuningKey], buckets: Sequence[int] | None, on_cpu: bool
) -> list[TuningKey]:
    """A missed layer gets its whole ladder, since the next run will meet other M."""
    shapes = dict.fromkeys(Shape(key.op, key.n, key.k) for key in missed)
    keys = keys_of(shapes, buckets, on_cpu)
    if buckets is not None:
        return keys
    usual = [it for it in keys if it.m <= Reach().tokens or not registry.parse(it.op).is_pretuned]
    return list(dict.fromkeys([*missed, *usual]))


def within(keys: Iterable[TuningKey], calls: Sequence[Call], reach: Reach) -> list[TuningKey]:
    """Those keys of the calls' shapes that a server of this reach looks up."""
    ends: dict[Shape, int] = {}
    for call in calls:
        end = _core.bucket(reach.requests if call.per_request else reach.tokens)
        ends[call.shape] = max(end, ends.get(call.shape, 0))
    return [key for key in keys if key.m <= ends[Shape(key.op, key.n, key.k)]]


def stand_ins(key: TuningKey, on_cpu: bool) -> list[TuningKey]:
    """The entries that a call tries, in order, if its key has none. See csrc/core/table.cc."""
    last = registry.parse(key.op).last_bucket
    if key.m <= last:
        return []
    lowest = _core.lowest_stand_in(*key, _core.CPU) if on_cpu else last
    buckets = [m for m in reversed(_core.LADDER) if lowest <= m < key.m]
    return [key._replace(m=m) for m in buckets]


def split_for_cpu(calls: Sequence[Call]) -> tuple[list[Call], list[Call]]:
    """The calls that `pretune` tunes on a CPU, and those that would take it many seconds each."""
    slow = [call for call in calls if not _is_quick_on_cpu(call.shape, _CPU_LEAST_M)]
    return [call for call in calls if call not in slow], slow


def _is_quick_on_cpu(shape: Shape, m: int) -> bool:
    flops = registry.describe(TuningKey(shape.op, m, shape.n, shape.k)).flops
    return m <= _CPU_LARGEST_M and flops <= _CPU_MOST_FLOPS


def _default_buckets(shape: Shape, on_cpu: bool) -> list[int]:
    largest = registry.parse(shape.op).largest_usual_m
    first, *others = _core.LADDER
    return [
        first,
        *takewhile(lambda m: _is_quick_on_cpu(shape, m) if on_cpu else m <= largest, others),
    ]
