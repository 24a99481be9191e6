"""Where each expert's rows lie, in the routings that timed calls take in turn.

A config that wins on just one routing owes much to how its tiles happen to fill the card, and can
be 30% slower on the next.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import cycle
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from paddle_tune import _core
from paddle_tune.models.sharding import Kind
from paddle_tune.tuning.search import MOST_CALLS
from paddle_tune.tuning.workloads.protocol import Indices, Operand, Spread

Layout = Literal["dense", "offsets", "masked", "contiguous"]

READ_SHARE = 0.4  # The timed calls together reach about this share of the experts, or more.

# The experts' shares of the rows, as shapes of a gamma distribution; the largest is an even random
# router. A long call is timed only on the first.
_EVENNESS = (4, 10**12, 2, 10**12)
# In a mask each expert has room for the busiest one's rows, so much skew takes much memory.
_LARGEST_SKEWED_MASK, _MILD_EVENNESS = 256, (16, 10**12)
# No hint is below 1, so that one also stands for far fewer rows than experts: this many times.
_THINNING_AT_LEAST_HINT = (2, 32, 8, 32)
_BLOCK_EVENNESS = (2, 10**12, 4, 16)
# FastDeploy gives this hint at every decode step, when an expert really has a few rows.
_DECODE_HINT, _DECODE_ROWS = 128, 16
_ROW_ALIGNMENT = 128  # Of each expert in the contiguous layout.
_LARGEST_TOP_K = 8
_MOST_SCORES = 2**16  # Past this many, it no longer shows that a token's experts differ.


def kinds_of(layout: str) -> tuple[Kind, ...]:
    return ("dense",) if layout == "dense" else ("expert",)


class Rows:
    """The rows of a key. M is the key's."""

    def __init__(self, layout: Layout, m: int, experts: int = 1) -> None:
        self.layout, self._m, self._experts = layout, m, experts
        self.count = _core.offsets_key_rows(m, experts) if layout == "offsets" else m * experts

    @cached_property
    def _counts(self) -> NDArray[np.int32]:
        if self.layout == "dense":
            return np.full((1, 1, 1), self._m, np.int32)
        if self.layout == "masked" and self._m == 1:
            return routed_counts(self.count, self._experts, thinning=_THINNING_AT_LEAST_HINT)
        is_roomy = self.layout == "masked" and self._m > _LARGEST_SKEWED_MASK
        return routed_counts(self.count, self._experts, _MILD_EVENNESS if is_roomy else _EVENNESS)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of x and of the output, but for the last dimension."""
        if self.layout == "masked":
            return self._experts, int(self._counts[0].max())
        return (self.count,)

    @property
    def real_rows(self) -> float:
        """In the mean timed call."""
        return float(self._counts[0].sum(axis=1).mean())

    @property
    def busy_experts(self) -> float:
        """In the mean timed call."""
        return float(np.count_nonzero(self._counts[0], axis=1).mean())

    @cached_property
    def spans(self) -> list[range]:
        """Each expert's rows in the routing that is checked, with x seen as a matrix."""
        counts = self._counts[0, 0].tolist()
        step = self.shape[-1]
        starts = range(0, step * len(counts), step)
        if self.layout != "masked":
            starts = (np.cumsum(counts) - counts).tolist()
        return [range(start, start + count) for start, count in zip(starts, counts, strict=True)]

    def experts_of(self, rows: Indices) -> Indices:
        return np.searchsorted([span.stop for span in self.spans], rows, side="right")

    def weight(
        self, dtype: str, shape: tuple[int, ...], values: Spread | Callable[[], bytes]
    ) -> Operand:
        """An operand of which each expert has one."""
        if self.layout == "dense":
            return Operand(dtype, shape, values, is_weight=True)
        shape = self._experts, *shape
        return Operand(dtype, shape, values, is_weight=True, read_share=READ_SHARE)

    @cached_property
    def routing(self) -> Operand:
        """The offsets or the counts."""
        values = self._counts if self.layout == "masked" else self._counts.cumsum(2, np.int32)
        return _in_turn(values)


class MaskedBlockRows(Rows):
    """As FastDeploy calls the block-scaled GEMM in decode."""

    @cached_property
    def _counts(self) -> NDArray[np.int32]:
        rows = (_DECODE_ROWS if self._m == _DECODE_HINT else self._m) * self._experts
        return np.array(
            [[skewed_counts(rows, self._experts, it) for it in _BLOCK_EVENNESS]], np.int32
        )

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self._experts, max(self._m, int(self._counts.max()))


class ContiguousRows(Rows):
    """M is the rows, padding included, over the number of experts."""

    @cached_property
    def _spans_of_routings(self) -> list[list[range]]:
        tokens = max(self._m - _ROW_ALIGNMENT // 2, -(-self._m // 8)) * self._experts
        routings = []
        for evenness in _BLOCK_EVENNESS:
            spans, start = [], 0
            for count in skewed_counts(tokens, self._experts, evenness):
                spans.append(range(self.count)[start : start + count])
                start += -(-count // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
            routings.append(spans)
        return routings

    @cached_property
    def _counts(self) -> NDArray[np.int32]:
        return np.array([[list(map(len, spans)) for spans in self._spans_of_routings]], np.int32)

    @cached_property
    def spans(self) -> list[range]:
        return self._spans_of_routings[0]

    @cached_property
    def routing(self) -> Operand:
        """Each row's expert, or -1 for padding."""
        indices = np.full((1, len(_BLOCK_EVENNESS), self.count), -1, np.int32)
        for routing, spans in zip(indices[0], self._spans_of_routings, strict=True):
            for expert, span in enumerate(spans):
                routing[span.start : span.stop] = expert
        return _in_turn(indices)


def _in_turn(values: NDArray[np.int32]) -> Operand:
    """From [pass, routing, value]."""
    first, *others = (each.tobytes() for each in values.reshape(-1, values.shape[2]))
    return Operand("int32", values.shape[2:], first, alternatives=tuple(others), passes=len(values))


def skewed_counts(rows: int, experts: int, evenness: int = _BLOCK_EVENNESS[0]) -> list[int]:
    """Rows for each expert. By default one gets a few times the mean, and an eighth get none."""
    chance = np.random.default_rng([experts, evenness])
    shares = chance.gamma(evenness, size=experts)
    shares[: (experts + 2 * evenness) // (4 * evenness)] = 0
    chance.shuffle(shares)
    ends = np.rint(shares.cumsum() / shares.sum() * rows).astype(np.int64)
    return [int(count) for count in np.diff(ends, prepend=0)]


@lru_cache(512)
def routed_counts(
    rows: int, experts: int, evenness: tuple[int, ...] = _EVENNESS, thinning: tuple[int, ...] = (1,)
) -> NDArray[np.int32]:
    """Each expert's rows, as [pass, routing, expert]. No two passes share an expert."""
    chance = np.random.default_rng(experts)
    # The same at every M, so that timings at neighbouring M compare.
    shares = [chance.gamma(each, size=experts) for each in evenness]
    order = chance.permutation(experts)
    counts = np.array(
        [_route(-(-rows // fewer), each, chance) for each, fewer in zip(shares, cycle(thinning))]
    )
    busy = int(np.count_nonzero(counts, axis=1).max())
    busy_first = np.take_along_axis(counts, np.argsort(counts == 0, 1, kind="stable"), 1)
    passes = range(min(experts // busy, MOST_CALLS))
    return np.array([busy_first[:, order - turn * busy] for turn in passes], np.int32)


def _route(rows: int, shares: NDArray[np.float64], chance: np.random.Generator) -> Indices:
    experts = len(shares)
    top_k = min(max(experts // 4, 1), _LARGEST_TOP_K)
    tokens = -(-rows // top_k)
    if tokens * experts > _MOST_SCORES:
        return chance.multinomial(rows, shares / shares.sum())
    return np.bincount(_choose(tokens, top_k, shares, chance).ravel()[:rows], minlength=experts)


def routed_ids(tokens: int, top_k: int, experts: int, ranks: int) -> NDArray[np.int32]:
    """Each token's experts as [routing, token, choice], with -1 for those on other ranks."""
    chance, total = np.random.default_rng(experts), max(experts * ranks, top_k)
    ids = np.array(
        [_choose(tokens, top_k, chance.gamma(it, size=total), chance) for it in _EVENNESS], np.int32
    )
    return np.where(ids < experts, ids, np.int32(-1))


def _choose(
    tokens: int, top_k: int, shares: NDArray[np.float64], chance: np.random.Generator
) -> Indices:
    scores = chance.exponential(size=(tokens, len(shares))) / shares  # The least top_k are chosen.
    return np.argpartition(scores, top_k - 1, axis=1)[:, :top_k]
