"""The cells that the benchmark times."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

LAYER_SET = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # Llama-3.1-8B
SECOND_SET = [(10240, 8192), (8192, 3584), (3584, 18944), (1280, 8192), (2112, 7168), (4096, 10944)]
REGIMES = {"decode": (1, 4, 16), "mid": (64, 128, 256, 512), "prefill": (1024, 4096, 16384)}
INT4_VARIANTS = ["channel", "channel_fast", "channel_interleaved", "g128", "g128_zeros"]
INT4_VARIANTS += ["g128_rounded"]

BETWEEN_VARIANTS = ["channel_between", "g128_between"]
BETWEEN_SIZES = (136, 200, 280, 400, 600, 800, 1100, 1500, 2300)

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


class MoeModel(NamedTuple):
    """One rank's share of a model's experts."""

    experts: int
    top_k: int
    hidden: int
    intermediate: int


MOE_MODELS = {
    "qwen3_30b": MoeModel(128, 8, 2048, 768),
    "deepseek_tp8": MoeModel(256, 8, 7168, 256),
    "ernie_tp4": MoeModel(64, 8, 8192, 896),
    "deepseek_ep8": MoeModel(32, 1, 7168, 2048),
}
MOE_TOKENS = {"decode": (1, 16, 128), "mid": (1024,), "prefill": (8192,)}
GROUPED_VARIANTS = ["channel", "g128", "g32", "g128_masked", "g128_skewed"]
MOE_VARIANTS = ["g128", "fp8", "mxfp4"]

OPS = ["fp8int4", "fp8_block", "mixed_mm", "matmul", "gather_rows", "fp8int4_grouped", "moe"]
OPS += ["fp8fp4", "fp8fp4_grouped"]
# What is timed beside our tuned op, and the package that each needs, other than torch.
PEERS = {
    "humming": "humming",
    "mslk": "mslk",
    "deepgemm": "deep_gemm",
    "read_floor": "triton",
    "cublaslt_fp8": None,
    "cublaslt_fp8_fast": None,
    "cublas_bf16": None,
    "memcpy": None,
    "copy_kernel": None,
    "paddle_tune_untuned": None,
    "paddle_tune_best": None,
    "paddle_tune_fp8": None,
}


class Case(NamedTuple):
    """With top_k, M counts tokens. Of `moe`, N and K are the intermediate and hidden sizes."""

    op: str
    variant: str
    m: int
    n: int
    k: int
    groups: int = 1
    regime: str = ""
    model: str = ""
    top_k: int = 0

    def __str__(self) -> str:
        return f"{self.op} {self.variant} {self.groups}x{self.m}x{self.n}x{self.k}"

    @property
    def groupsize(self) -> int:
        return {"g128": 128, "g32": 32}.get(self.variant.split("_")[0], -1)

    @property
    def has_mxfp4(self) -> bool:
        return self.op.startswith("fp8fp4") or self.variant == "mxfp4"

    @property
    def is_rounded(self) -> bool:
        return self.variant == "g128_rounded"


def regime_of(m: int) -> str:
    if m <= max(REGIMES["decode"]):
        return "decode"
    return "mid" if m < min(REGIMES["prefill"]) else "prefill"


def random_sizes(seed: int) -> list[int]:
    """As many as BETWEEN_SIZES, one from each equal share of their range's logarithm."""
    chance, count = random.Random(seed), len(BETWEEN_SIZES)
    edges = [round(128 * math.exp(math.log(2560 / 128) * i / count)) for i in range(count + 1)]
    return [chance.randint(edges[i] + 1, edges[i + 1]) for i in range(count)]


def _dense_cases(op: str, variant: str, n: int, k: int, sizes: Sequence[int]) -> Iterator[Case]:
    return (Case(op, variant, m, n, k, regime=regime_of(m)) for m in sizes)


def _int4_cases(between_sizes: Sequence[int]) -> Iterator[Case]:
    for n, k in LAYER_SET + SECOND_SET:
        in_layer_set = (n, k) in LAYER_SET
        for variant in INT4_VARIANTS if in_layer_set else ["channel", "g128"]:
            for regime, sizes in REGIMES.items():
                if variant != "channel_interleaved" or regime == "decode":
                    yield from _dense_cases("fp8int4", variant, n, k, sizes)
        for variant in BETWEEN_VARIANTS if in_layer_set else []:
            yield from _dense_cases("fp8int4", variant, n, k, between_sizes)


def _expert_cases(name: str, model: MoeModel) -> Iterator[Case]:
    experts, top_k, hidden, intermediate = model
    # Top-1 stands for expert parallelism, where a rank receives a row for each of 8 choices.
    spread = 8 if top_k == 1 else 1
    sizes = [(regime, spread * m) for regime, tokens in MOE_TOKENS.items() for m in tokens]
    for op, variants, n, k in (
        ("fp8int4_grouped", GROUPED_VARIANTS, 2 * intermediate, hidden),
        ("fp8int4_grouped", GROUPED_VARIANTS, hidden, intermediate),
        ("fp8fp4_grouped", ["offsets"], 2 * intermediate, hidden),
        ("fp8fp4_grouped", ["offsets"], hidden, intermediate),
        ("moe", MOE_VARIANTS, intermediate, hidden),
    ):
        for variant, (regime, m) in product(variants, sizes):
            yield Case(op, variant, m, n, k, experts, regime, name, top_k)


def all_cases(
    between_sizes: Sequence[int] = BETWEEN_SIZES, models: Mapping[str, MoeModel] = MOE_MODELS
) -> Iterator[Case]:
    """Cases that share their weights follow one another."""
    yield from _int4_cases(between_sizes)
    for (n, k), sizes in product(LAYER_SET + SECOND_SET, REGIMES.values()):
        yield from _dense_cases("fp8fp4", "dense", n, k, sizes)
    for n, k in EXPERT_SHAPES:
        for variant, sizes in GROUPS_AND_ROWS.items():
            for groups, m in sizes:
                # An expert's 32 rows are still bound by reading its weights.
                regime = "decode" if m <= 32 else regime_of(m)
                yield Case("fp8_block", variant, m, n, k, groups, regime)
    for (n, k), variant, sizes in product(LAYER_SET, SIXTEEN_BIT_VARIANTS, REGIMES.values()):
        yield from _dense_cases(variant.removesuffix("_t"), variant, n, k, sizes)
    for (n, k), variant in product(GATHERED_SHAPES, GATHER_VARIANTS):
        yield from _dense_cases("gather_rows", variant, n, k, [GATHERED_ROWS])
    for name, model in models.items():
        yield from _expert_cases(name, model)
