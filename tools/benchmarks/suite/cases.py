"""The cells that the benchmark times."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

LAYER_SET = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # Llama-3.1-8B
SECOND_SET = [(10240, 8192), (8192, 3584), (3584, 18944), (1280, 8192), (2112, 7168), (4096, 10944)]
REGIMES = {"decode": (1, 4, 16), "mid": (64, 128, 256, 512), "prefill": (1024, 4096, 16384)}
BETWEEN_SIZES = (136, 200, 280, 400, 600, 800, 1100, 1500, 2300)

# The variants of each op. Case.format reads the weights' format from the words of both names.
DENSE_OPS = {
    "gemm_16bit": "int4_g128 int4_g128_between int4_g128_zeros int4_channel int8_channel int8_g128 "
    "mxfp4 nvfp4",
    "fp8int4": "channel channel_fast channel_interleaved channel_between g128 g128_between "
    "g128_zeros g128_rounded",
    "fp8fp4": "dense",
    "mixed_mm": "mixed_mm mixed_mm_t",  # With _t, the weights are the transposed view of [N,K].
    "matmul": "matmul matmul_t",
}
SECOND_SET_VARIANTS = ["int4_g128", "int4_channel", "channel", "g128", "dense"]
GROUPED_OPS = {
    "grouped_16bit": "int4_g128 int4_g128_zeros int4_channel int8_channel mxfp4 nvfp4",
    "fp8int4_grouped": "channel g128 g128_masked g128_skewed g32",
    "fp8fp4_grouped": "offsets",
}
MOE_OPS = {"moe_16bit": "int4_g128 mxfp4", "moe": "g128 fp8 mxfp4"}
OPS = [*DENSE_OPS, *GROUPED_OPS, *MOE_OPS, "mlp", "fp8_block", "gather_rows"]

MLP_HIDDEN, MLP_INTERMEDIATES, MLP_SIZES = 4096, (3584, 14336), (1, 16, 128, 512, 4096)
FP8_BLOCK_SHAPES = [(4096, 7168), (7168, 2048), (1536, 2048), (2048, 768)]
GROUPS_AND_ROWS = {
    "dense": [(1, 64), (1, 4096)],
    "contiguous": [(4, 8192), (32, 256)],
    "masked": [(32, 4), (32, 32), (4, 256)],
    "contiguous_skewed": [(32, 256)],
    "masked_skewed": [(32, 32)],
    "masked_hint128": [(32, 4)],
}
GATHERED_ROWS, GATHERED_ROW_BYTES = 32768, (2048, 7168, 8192)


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
MOE_TOKENS = (1, 16, 128, 1024, 8192)

# What is timed beside our tuned op, and the package that each needs, other than torch.
PEERS = {
    "humming": "humming",
    "marlin": "vllm",
    "machete": "vllm",
    "mslk": "mslk",
    "deepgemm": "deep_gemm",
    "read_floor": "triton",
    **dict.fromkeys(["cublas", "cublas_bf16", "cublaslt_fp8", "cublaslt_fp8_fast"]),
    **dict.fromkeys(["memcpy", "copy_kernel"]),
    **dict.fromkeys(f"paddle_tune_{it}" for it in ("untuned", "best", "portable", "fp8", "gemms")),
    "paddle_tune_float16": None,
}
PEERS_ON_REQUEST = ["marlin", "machete", "paddle_tune_portable", "paddle_tune_float16"]


class Format(NamedTuple):
    weight_format: str
    input_format: str
    groupsize: int
    zero_points: bool = False


class Case(NamedTuple):
    """With top_k, M counts tokens. In a whole layer, N and K are intermediate and hidden sizes."""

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

    def has(self, word: str) -> bool:
        return word in f"{self.op}_{self.variant}".split("_")

    @property
    def format(self) -> Format:
        input_format = "16bit" if self.has("16bit") else "fp8"
        if self.has("mxfp4") or self.has("fp8fp4"):
            return Format("mxfp4", input_format, 32)
        if self.has("nvfp4"):
            return Format("nvfp4", input_format, 16)
        groupsize = -1 if self.has("channel") else 32 if self.has("g32") else 128
        weight_format = "int8" if self.has("int8") else "int4"
        return Format(weight_format, input_format, groupsize, self.has("zeros"))

    @property
    def is_block_scaled(self) -> bool:
        return self.op == "fp8_block" or (self.op == "moe" and self.has("fp8"))

    @property
    def is_layer(self) -> bool:
        return self.op in (*MOE_OPS, "mlp")

    @property
    def routed_rows(self) -> int:
        return self.m * (self.top_k or 1)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """N and K of each GEMM: in a whole layer, of gate_up and of down."""
        return [(2 * self.n, self.k), (self.k, self.n)] if self.is_layer else [(self.n, self.k)]

    @property
    def series(self) -> "Case":
        """What the cases that differ only in M have in common."""
        return self._replace(m=0, regime="")


def regime_of(m: int) -> str:
    if m <= max(REGIMES["decode"]):
        return "decode"
    return "mid" if m < min(REGIMES["prefill"]) else "prefill"


def random_sizes(seed: int) -> list[int]:
    """As many as BETWEEN_SIZES, one from each equal share of their range's logarithm."""
    chance, count = random.Random(seed), len(BETWEEN_SIZES)
    edges = [round(128 * math.exp(math.log(2560 / 128) * i / count)) for i in range(count + 1)]
    return [chance.randint(edges[i] + 1, edges[i + 1]) for i in range(count)]


def _variants(ops: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(op, variant) for op, variants in ops.items() for variant in variants.split()]


def dense_cases(
    shapes: Sequence[tuple[int, int]] = (),
    sizes: Sequence[int] = (),
    between_sizes: Sequence[int] = BETWEEN_SIZES,
) -> Iterator[Case]:
    """Here and below, no shapes or no sizes mean the usual ones."""
    sizes = sizes or [m for regime in REGIMES.values() for m in regime]
    for op, variant in _variants(DENSE_OPS):
        usual = LAYER_SET + (SECOND_SET if variant in SECOND_SET_VARIANTS else [])
        own_sizes = between_sizes if variant.endswith("_between") else sizes
        for (n, k), m in product(shapes or usual, own_sizes):
            if variant != "channel_interleaved" or regime_of(m) == "decode":
                yield Case(op, variant, m, n, k, regime=regime_of(m))


def expert_cases(models: Mapping[str, MoeModel], sizes: Sequence[int] = ()) -> Iterator[Case]:
    for (op, variant), (name, model) in product(_variants(GROUPED_OPS | MOE_OPS), models.items()):
        experts, top_k, hidden, intermediate = model
        # Top-1 stands for expert parallelism, where a rank receives a row for each of 8 choices.
        spread = 8 if top_k == 1 else 1
        layer = Case("moe", variant, 0, intermediate, hidden)
        shapes = [(intermediate, hidden)] if op in MOE_OPS else layer.shapes
        for (n, k), tokens in product(shapes, sizes or MOE_TOKENS):
            regime = "decode" if tokens <= 128 else "mid" if tokens <= 2048 else "prefill"
            yield Case(op, variant, spread * tokens, n, k, experts, regime, name, top_k)


def other_cases(sizes: Sequence[int] = ()) -> Iterator[Case]:
    for variant, n, m in product(["16bit", "fp8"], MLP_INTERMEDIATES, sizes or MLP_SIZES):
        yield Case("mlp", variant, m, n, MLP_HIDDEN, regime=regime_of(m))
    for (n, k), (variant, groups_and_rows) in product(FP8_BLOCK_SHAPES, GROUPS_AND_ROWS.items()):
        for groups, m in groups_and_rows:
            # An expert's 32 rows are still bound by reading its weights.
            yield Case("fp8_block", variant, m, n, k, groups, "decode" if m <= 32 else regime_of(m))
    for n, variant in product(GATHERED_ROW_BYTES, ["gather_int32", "gather_int64"]):
        yield Case("gather_rows", variant, GATHERED_ROWS, n, 1, regime="prefill")
