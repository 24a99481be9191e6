"""The cells that the benchmark times."""

from collections.abc import Iterator
from typing import NamedTuple

LAYER_SET = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # Llama-3.1-8B
SECOND_SET = [(10240, 8192), (8192, 3584), (3584, 18944), (1280, 8192), (2112, 7168), (4096, 10944)]
REGIMES = {"decode": (1, 4, 16), "mid": (64, 128, 256, 512), "prefill": (1024, 4096, 16384)}
INT4_VARIANTS = ["channel", "channel_fast", "channel_interleaved", "g128", "g128_zeros"]

EXPERT_SHAPES = [(4096, 7168), (7168, 2048), (1536, 2048), (2048, 768)]
GROUPS_AND_ROWS = {
    "dense": [(1, 64), (1, 4096)],
    "contiguous": [(4, 8192), (32, 256)],
    "masked": [(32, 4), (32, 32), (4, 256)],
    "contiguous_skewed": [(32, 256)],
    "masked_skewed": [(32, 32)],
    "masked_hint128": [(32, 4)],
}
VARIANTS = [*INT4_VARIANTS, *GROUPS_AND_ROWS]


class Case(NamedTuple):
    op: str
    variant: str
    m: int
    n: int
    k: int
    groups: int = 1


def all_cases() -> Iterator[Case]:
    for n, k in LAYER_SET + SECOND_SET:
        for variant in INT4_VARIANTS if (n, k) in LAYER_SET else ["channel", "g128"]:
            for regime, sizes in REGIMES.items():
                if variant != "channel_interleaved" or regime == "decode":
                    yield from (Case("fp8int4", variant, m, n, k) for m in sizes)
    for n, k in EXPERT_SHAPES:
        for variant, sizes in GROUPS_AND_ROWS.items():
            yield from (Case("fp8_block", variant, m, n, k, groups) for groups, m in sizes)
