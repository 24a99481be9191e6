"""How a layer is stored, and which variant of our ops then runs it."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import Literal

from paddle_tune import _core
from paddle_tune.weights.format import PER_CHANNEL as PER_CHANNEL

Format = Literal["int4", "int8", "mxfp4", "nvfp4", "fp8", "fp8_block", "unquantized", "unsupported"]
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
    "nvfp4",
    "fp8",
    "fp8_block",
    "none",
]

MXFP4_GROUPSIZE = 32
NVFP4_GROUPSIZE = 16
FP8_BLOCK = 128

_FLOAT_GROUPSIZES = {"mxfp4": MXFP4_GROUPSIZE, "nvfp4": NVFP4_GROUPSIZE, "fp8_block": FP8_BLOCK}


@dataclass(frozen=True)
class Variant:
    """What to call and to tune."""

    format: Format
    groupsize: int = PER_CHANNEL
    zero_points: bool = False
    problem: str = ""  # Why the format is "unsupported".
    activations: str = "16bit"  # What the checkpoint was made for, such as "fp8" or "nvfp4".

    @property
    def name(self) -> str:
        """Such as "int4.g128.zeros"."""
        is_grouped = self.format in ("int4", "int8") and self.groupsize > 0
        return self.format + f".g{self.groupsize}" * is_grouped + ".zeros" * self.zero_points

    @property
    def input_format(self) -> Literal["16bit", "fp8"]:
        """The checkpoint's own activations, or the nearest that its weights have kernels for."""
        may_choose = self.format in ("int4", "mxfp4") and self.activations == "fp8"
        return "fp8" if may_choose or self.format in ("fp8", "fp8_block") else "16bit"

    @property
    def notice(self) -> str:
        """For the user, if `input_format` is not what the checkpoint was made for."""
        if self.activations == self.input_format or self.problem:
            return ""
        return (
            f"the checkpoint's {self.format} layers were made for {self.activations} activations, "
            f"which paddle_tune lacks for them, so they run with {self.input_format} activations"
        )


MXFP4 = Variant("mxfp4", MXFP4_GROUPSIZE)


@dataclass(frozen=True)
class Scheme:
    layout: Layout
    format: Format
    groupsize: int = PER_CHANNEL  # As stored.
    asymmetric: bool = False
    activations: str = "16bit"
    static_x: bool = False  # A stored activation scale is one for fp8.
    reordered: bool = False  # Scale groups follow activation order, until g_idx says otherwise.
    hadamard_block_size: int = 0
    problem: str = ""


UNQUANTIZED = Scheme("none", "unquantized")


def unsupported(problem: str) -> Scheme:
    return Scheme("none", "unsupported", problem=problem)


def integers(
    layout: Layout, bits: int, groupsize: int, asymmetric: bool = False, activations: str = "16bit"
) -> Scheme:
    if bits not in (4, 8):
        return unsupported(f"its weights have {bits} bits; 4 and 8 bits are read")
    groupsize = groupsize if groupsize > 0 else PER_CHANNEL
    return Scheme(layout, "int4" if bits == 4 else "int8", groupsize, asymmetric, activations)


def floats(form: Literal["mxfp4", "nvfp4", "fp8", "fp8_block"], activations: str) -> Scheme:
    return Scheme(form, form, _FLOAT_GROUPSIZES.get(form, PER_CHANNEL), activations=activations)


def fp8_blocks(block: list[int], activations: str = "fp8") -> Scheme:
    if block == [FP8_BLOCK, FP8_BLOCK]:
        return floats("fp8_block", activations)
    return unsupported(f"its fp8 weights are scaled in blocks of {block[:3]}; 128 x 128 is read")


def common_variant(schemes: Collection[Scheme], k_share: int = 0) -> Variant:
    """The one variant that holds all these layers exactly, as one GEMM or as a layer's experts.

    `k_share` is each rank's part of K where TP splits it. Stored scales are repeated into the
    largest of our groups that lies within every stored group and, if any does, within each share.
    """
    if problem := _problem(schemes):
        return Variant("unsupported", problem=problem)
    form = next(iter(schemes)).format
    kinds = {it.activations for it in schemes}
    activations = "16bit" if "16bit" in kinds else min(kinds)
    zero_points = any(it.asymmetric for it in schemes)
    stored = [it.groupsize for it in schemes if it.groupsize != PER_CHANNEL]
    if not stored:  # The ops take zero points only with groups.
        groupsize = max(_groupsizes(form)) if zero_points else PER_CHANNEL
    else:
        groupsize = gcd(*stored, max(_groupsizes(form)))
        if gcd(groupsize, k_share) in _groupsizes(form):
            groupsize = gcd(groupsize, k_share)
    return Variant(form, groupsize, zero_points, activations=activations)


@cache
def _groupsizes(form: Format) -> list[int]:
    """Of the scale groups that the ops take. A format's first packing takes all that any does."""
    packing = next(it for it in _core.PACKINGS.values() if it.weight_format == form)
    return [it for it in packing.groupsizes if it != PER_CHANNEL]


def _problem(schemes: Collection[Scheme]) -> str:
    if stated := [it.problem for it in schemes if it.problem]:
        return stated[0]
    if len(forms := sorted({it.format for it in schemes})) > 1:
        return f"one GEMM cannot hold both {forms[0]} and {forms[1]} weights; load each on its own"
    for it in schemes:
        if it.groupsize != PER_CHANNEL and it.groupsize % (least := min(_groupsizes(it.format))):
            return (
                f"its group size is {it.groupsize}, which no {it.format} kernel takes; "
                f"quantise it with a multiple of {least}"
            )
        if it.asymmetric and it.format != "int4":
            return f"its {it.format} weights have zero points; quantise them symmetrically"
    return ""
