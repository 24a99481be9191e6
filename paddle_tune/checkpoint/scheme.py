"""How a layer is stored, and which variant of our ops then runs it."""

from dataclasses import dataclass
from math import gcd
from typing import Literal

Format = Literal["int4", "mxfp4", "fp8_block", "unquantized", "unsupported"]
Layout = Literal[
    "compressed_tensors",
    "awq",
    "gptq",
    "gptq_v2",
    "modelopt",
    "deepseek_w4afp8",
    "ernie_plain",
    "ernie_w4afp8",
    "ernie_w4a8",
    "mxfp4",
    "fp8_block",
    "unquantized",
    "unsupported",
]

PER_CHANNEL = -1
INT4_GROUPSIZES = (128, 64, 32)
MXFP4_GROUPSIZE = 32
FP8_BLOCK = 128


@dataclass(frozen=True)
class Variant:
    """What to call and to tune. `groupsize` and `zero_points` are the int4 ops' arguments."""

    format: Format
    groupsize: int = PER_CHANNEL
    zero_points: bool = False
    problem: str = ""  # Why the format is "unsupported".

    @property
    def name(self) -> str:
        """Such as "int4.g128.zeros"."""
        groups = f".g{self.groupsize}" if self.format == "int4" and self.groupsize > 0 else ""
        return self.format + groups + ".zeros" * self.zero_points


MXFP4 = Variant("mxfp4", MXFP4_GROUPSIZE)


@dataclass(frozen=True)
class Scheme:
    layout: Layout
    groupsize: int = PER_CHANNEL  # As stored.
    asymmetric: bool = False
    static_x: bool = False  # A stored activation scale is one for fp8.
    reordered: bool = False  # GPTQ's desc_act, until g_idx proves to be in order.
    hadamard_block_size: int = 0
    problem: str = ""

    def variant(self, k_share: int = 0) -> Variant:
        """`k_share` is each rank's part of K where TP splits it, and else 0.

        Stored scales are repeated into the largest of our groups that no share cuts.
        """
        if self.layout == "unquantized":
            return Variant("unquantized")
        if self.layout == "unsupported" or self.reordered:
            return Variant("unsupported", problem=self.problem or ACTIVATION_ORDER)
        if self.layout == "mxfp4":
            return _uncut(MXFP4, k_share, MXFP4_GROUPSIZE)
        if self.layout == "fp8_block":
            return _uncut(Variant("fp8_block", FP8_BLOCK), k_share, FP8_BLOCK)
        if self.groupsize == PER_CHANNEL:  # Our ops take zero points only with groups.
            groupsize = INT4_GROUPSIZES[0] if self.asymmetric else PER_CHANNEL
            return Variant("int4", groupsize, self.asymmetric)
        least = INT4_GROUPSIZES[-1]
        if self.groupsize % least:
            return Variant(
                "unsupported",
                problem=f"its group size is {self.groupsize}, which does not divide into our "
                f"groups of 32, 64 or 128; quantise it with a multiple of {least}",
            )
        groupsize = gcd(self.groupsize, k_share, INT4_GROUPSIZES[0])
        return _uncut(Variant("int4", groupsize, self.asymmetric), k_share, least)


ACTIVATION_ORDER = (
    "its scale groups follow activation order, not K; "
    'quantise it with desc_act off, or with actorder "weight"'
)
UNQUANTIZED = Scheme("unquantized")


def unsupported(problem: str) -> Scheme:
    return Scheme("unsupported", problem=problem)


def _uncut(variant: Variant, k_share: int, multiple: int) -> Variant:
    if k_share % multiple == 0:
        return variant
    return Variant(
        "unsupported",
        problem=f"a rank's share of {k_share} channels is not a multiple of {multiple}, "
        "so it cuts their scale groups; use a smaller tp",
    )
