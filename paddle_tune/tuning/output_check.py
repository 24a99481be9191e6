"""Checks one call: every output is written, nothing past them is, and a sample is right."""

import math
import random

import numpy as np

from paddle_tune.tuning.arena import GUARD_BYTES, Arena
from paddle_tune.tuning.workloads.numbers import STORAGE
from paddle_tune.tuning.workloads.protocol import Expected, Indices, Operand, Workload

_POISON_BYTES = 2
_UNTOUCHED_GUARD = b"\xff" * GUARD_BYTES
_SAMPLED_ROWS = 8
# Weights are read in strips of columns, so a sample takes several columns from each of a few.
_STRIP, _SAMPLED_STRIPS, _COLUMNS_IN_A_STRIP = 16, 6, 4


def poison_output(arena: Arena, workload: Workload) -> None:
    for name in workload.outputs():
        size = workload.operands()[name].size + GUARD_BYTES
        # An output of odd size is padded, so there is room to round up.
        arena.bench.poison(arena.address(name), -(-size // _POISON_BYTES))


def why_wrong(arena: Arena, workload: Workload) -> str | None:
    """Judges what a call has left in the poisoned outputs."""
    outputs, operands = workload.outputs(), workload.operands()
    for name, wanted in outputs.items():
        if reason := _why_wrong(arena, name, operands[name], wanted):
            return f"in {name}, {reason}" if len(outputs) > 1 else reason
    return None


def _why_wrong(arena: Arena, name: str, out: Operand, wanted: Expected) -> str | None:
    start, spans = arena.address(name), wanted.live_rows
    width, item = out.shape[-1], STORAGE[out.dtype].itemsize
    unwritten = sum(
        _count_unwritten(arena, start + span.start * width * item, len(span) * width, item)
        for span in _joined(spans)
    )
    if unwritten:
        return f"{'' if item == _POISON_BYTES else 'at least '}{unwritten} outputs were not written"
    if arena.bench.read([start + out.size], GUARD_BYTES) != _UNTOUCHED_GUARD:
        return "it wrote past the end of the output"

    rows = _sample_rows(spans, random.Random(math.prod(out.shape)))
    # The same columns at every M, since those of a [K,N] weight are slow to read.
    columns = _sample_columns(width, random.Random(width))
    if wanted.tolerance == 0:  # A copy has nothing to compute, so whole rows cost no more.
        columns = np.arange(width)
    expected = wanted.reference(arena.read_rows, rows, columns)
    with np.errstate(all="ignore"):
        actual = arena.read_rows(name, rows)[:, columns].astype(np.float64)
        size = max(float(np.linalg.norm(expected)), out.typical * math.sqrt(expected.size))
        distance = np.linalg.norm(actual - expected)
        error = distance / size if distance else 0
    # The bound is for the whole output; a small sample scatters around it.
    if not error <= wanted.tolerance * (1 + 4 / math.sqrt(expected.size)):
        return f"the relative error is {error:.2g}, above the bound of {wanted.tolerance:g}"
    return None


def _joined(spans: list[range]) -> list[range]:
    """Each count waits for the device, so experts whose rows touch are counted at once."""
    joined = spans[:1]
    for span in spans[1:]:
        if span.start == joined[-1].stop:
            joined[-1] = range(joined[-1].start, span.stop)
        else:
            joined.append(span)
    return joined


def _count_unwritten(arena: Arena, start: int, count: int, item_bytes: int) -> int:
    """Exact for 16-bit values, and a lower bound for the others."""
    if item_bytes <= _POISON_BYTES:  # Single bytes are seen in aligned pairs.
        odd = start % _POISON_BYTES
        return arena.bench.count_poisoned(start + odd, (count * item_bytes - odd) // _POISON_BYTES)
    # The low half of a right float32 may look like poison, so close in on a whole value of it.
    halves = item_bytes // _POISON_BYTES
    suspects = [(start, count, arena.bench.count_poisoned(start, count * halves))]
    while suspects:
        start, count, poisoned = suspects.pop()
        if poisoned == count * halves:
            return count
        if poisoned >= halves:
            first = count // 2
            in_first = arena.bench.count_poisoned(start, first * halves)
            suspects.append((start + first * item_bytes, count - first, poisoned - in_first))
            suspects.append((start, first, in_first))
    return 0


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
