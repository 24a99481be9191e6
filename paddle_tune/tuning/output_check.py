"""Checks one call: every output is written, nothing past them is, and a sample is right."""

import math
import random

import numpy as np

from paddle_tune.tuning.arena import GUARD_BYTES, Arena
from paddle_tune.tuning.workloads.protocol import OUT, Indices, Workload

_ITEM_BYTES = 2
_SAMPLED_ROWS = 8
# Weights are read in strips of columns, so a sample takes several columns from each of a few.
_STRIP, _SAMPLED_STRIPS, _COLUMNS_IN_A_STRIP = 16, 6, 4


def poison_output(arena: Arena, workload: Workload) -> None:
    size = math.prod(workload.operands()[OUT].shape)
    arena.bench.poison(arena.address(OUT), size + GUARD_BYTES // _ITEM_BYTES)


def why_wrong(arena: Arena, workload: Workload) -> str | None:
    """Judges what a call has left in the poisoned output."""
    shape, start = workload.operands()[OUT].shape, arena.address(OUT)
    width, spans = shape[-1], workload.live_rows()
    unwritten = sum(
        arena.bench.count_poisoned(start + span.start * width * _ITEM_BYTES, len(span) * width)
        for span in spans
    )
    if unwritten:
        return f"{unwritten} outputs were not written"
    guard = GUARD_BYTES // _ITEM_BYTES
    if arena.bench.count_poisoned(start + math.prod(shape) * _ITEM_BYTES, guard) != guard:
        return "it wrote past the end of the output"

    chance = random.Random(math.prod(shape))
    rows, columns = _sample_rows(spans, chance), _sample_columns(width, chance)
    expected = workload.reference(arena.read_rows, rows, columns)
    with np.errstate(all="ignore"):
        actual = arena.read_rows(OUT, rows)[:, columns].astype(np.float64)
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    # The bound is for the whole output; a small sample scatters around it.
    if not error <= workload.tolerance * (1 + 4 / math.sqrt(expected.size)):
        return f"the relative error is {error:.2g}, above the bound of {workload.tolerance:g}"
    return None


def _sample_rows(spans: list[range], chance: random.Random) -> Indices:
    rows = {spans[0][0], spans[-1][-1], chance.choice(spans)[-1]}
    rows |= {chance.choice(chance.choice(spans)) for _ in range(_SAMPLED_ROWS - len(rows))}
    return np.array(sorted(rows), np.int64)


def _sample_columns(width: int, chance: random.Random) -> Indices:
    strips = [range(width)[start : start + _STRIP] for start in _sample_starts(width, chance)]
    count = -(-_SAMPLED_STRIPS * _COLUMNS_IN_A_STRIP // len(strips))
    columns = {each for strip in strips for each in chance.sample(strip, min(count, len(strip)))}
    return np.array(sorted({0, width - 1, *columns}), np.int64)


def _sample_starts(width: int, chance: random.Random) -> list[int]:
    starts = range(0, width, _STRIP)
    drawn = chance.sample(starts, min(_SAMPLED_STRIPS - 2, len(starts)))
    return sorted({starts[0], starts[-1], *drawn})
