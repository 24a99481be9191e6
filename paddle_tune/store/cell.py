"""A cell, the unit of tuning, and its key in the op-config file."""

import re
from bisect import bisect_left
from typing import NamedTuple

LADDER = (
    *(1, 2, 3, 4, 8, 12, 16, 32, 48, 64),
    *range(96, 256, 32),
    *range(256, 512, 64),
    *range(512, 1024, 128),
    *range(1024, 8192, 1024),
    *range(8192, 32769, 4096),
)
LARGEST_SIZE = 2**31 - 1
SIZE_MULTIPLE = 16  # Of N and K, in the quantised GEMMs.

KEY_PATTERN = re.compile(r"([\w.]+)-([1-9]\d{0,9})x([1-9]\d{0,9})x([1-9]\d{0,9})", re.ASCII)


def bucket(m: int) -> int:
    """The rung that serves `m` rows: the next one up, or the last."""
    return LADDER[min(bisect_left(LADDER, m), len(LADDER) - 1)]


class Reach(NamedTuple):
    """Where a server's ladder ends: for layers with a row for each token, and for logits."""

    tokens: int = 16384
    requests: int = 1024


class Cell(NamedTuple):
    op: str  # With its variant: "fp8_grouped_masked.e32".
    m: int  # A rung of the ladder.
    n: int
    k: int

    @property
    def key(self) -> str:
        return f"{self.op}-{self.m}x{self.n}x{self.k}"

    @property
    def by_shape(self) -> tuple[str, int, int, int]:
        """A sort key that keeps the rungs of one shape together."""
        return self.op, self.n, self.k, self.m


def parse_key(key: str) -> Cell | None:
    """The cell that a key names, or None for a key of another form."""
    match = KEY_PATTERN.fullmatch(key)
    if match is None:
        return None
    op, m, n, k = match.groups()
    return Cell(op, int(m), int(n), int(k))
