"""The cells that the benchmark times."""

from collections.abc import Iterator
from itertools import chain, product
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

# A variant that ends in _t has its weights as the transposed view of [N,K].
SIXTEEN_BIT_VARIANTS = ["mixed_mm", "mixed_mm_t", "matmul", "matmul_t"]
GATHER_VARIANTS = ["gather_int32", "gather_int64"]
GATHERED_ROWS, GATHERED_SHAPES = 32768, [(2048, 1), (7168, 1), (8192, 1)]  # N is a row's bytes.

OPS = ["fp8int4", "fp8_block", "mixed_mm", "matmul", "gather_rows"]
VARIANTS = [*INT4_VARIANTS, *GROUPS_AND_ROWS, *SIXTEEN_BIT_VARIANTS, *GATHER_VARIANTS]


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
    for (n, k), variant in product(LAYER_SET, SIXTEEN_BIT_VARIANTS):
        op = variant.removesuffix("_t")
        yield from (Case(op, variant, m, n, k) for m in chain(*REGIMES.values()))
    for (n, k), variant in product(GATHERED_SHAPES, GATHER_VARIANTS):
        yield Case("gather_rows", variant, GATHERED_ROWS, n, k)
