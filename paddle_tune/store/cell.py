"""A cell, the unit of tuning, and its key in the op-config file."""

import re
from typing import TYPE_CHECKING, NamedTuple

LARGEST_SIZE = 2**31 - 1
SIZE_MULTIPLE = 16  # Of N and K, in the quantised GEMMs.

KEY_PATTERN = re.compile(r"([\w.]+)-([1-9]\d{0,9})x([1-9]\d{0,9})x([1-9]\d{0,9})", re.ASCII)


if not TYPE_CHECKING:

    def __getattr__(name):
        """The ladder is the core's, which `shapes` and `doctor` must be able to do without."""
        if name in ("LADDER", "bucket"):
            from paddle_tune import _core

            return getattr(_core, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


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
