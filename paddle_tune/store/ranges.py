"""An entry that holds several configs, each for a range of its bucket's M.

Its text is `m<=1152 CONFIG; m<=1536 CONFIG; CONFIG`. The last config is the limit's, and takes
every M that is left. A plain config is thus an entry of one range.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

_LIMITED = re.compile(r"m<=([1-9][0-9]{0,8}) (kernel=[^;]*); ")


class Range(NamedTuple):
    first_m: int
    last_m: int
    config: str


def text_of(ranges: Sequence[Range]) -> str:
    *limited, last = ranges
    return "".join(f"m<={it.last_m} {it.config}; " for it in limited) + last.config


def split(entry: str) -> tuple[list[tuple[int, str]], str]:
    """Each limit with its config, and the bucket limit's config."""
    limited, position = [], 0
    while match := _LIMITED.match(entry, position):
        limited.append((int(match[1]), match[2]))
        position = match.end()
    return limited, entry[position:]


def limit_config(entry: str) -> str:
    return split(entry)[1]


def has_ranges(entry: str) -> bool:
    """Whether it has limits, which rise, and then one config."""
    limited, last = split(entry)
    rises = all(low < high for (low, _), (high, _) in pairwise(limited))
    return bool(limited) and rises and last.startswith("kernel=") and ";" not in last


def ranges_of(entry: str, first_m: int, last_m: int) -> list[Range]:
    """Those that calls from `first_m` to `last_m` meet."""
    limited, last = split(entry)
    ranges = []
    for limit, config in [*limited, (last_m, last)]:
        if first_m <= (end := min(limit, last_m)):
            ranges.append(Range(first_m, end, config))
            first_m = end + 1
    return ranges


def with_range(entry: str, first_m: int, last_m: int, new: Range) -> list[Range]:
    """The entry's ranges from `first_m` to `last_m`, with `new` laid over them."""
    below, above = (first_m, new.first_m - 1), (new.last_m + 1, last_m)
    ranges: list[Range] = []
    for it in *ranges_of(entry, *below), new, *ranges_of(entry, *above):
        is_same = ranges and ranges[-1].config == it.config
        ranges.append(it._replace(first_m=ranges.pop().first_m) if is_same else it)
    return ranges


def ends_by_config(ranges: Sequence[Range]) -> dict[str, list[int]]:
    """The least and the greatest M that each config serves."""
    ends: dict[str, list[int]] = {}
    for first_m, last_m, config in ranges:
        ends.setdefault(config, [first_m, last_m])[1] = last_m
    return ends
