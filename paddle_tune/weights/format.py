"""The registry of weight formats. It is read from the core, so a new format needs no line here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

from paddle_tune import _core
from paddle_tune.errors import InputError, excerpt

PER_CHANNEL = -1
SCALE_DTYPES = ("float16", "bfloat16", "float32")
# 16-bit x comes first, as the default. A lossy packing is reached only through its own ops.
_PACKINGS = sorted(
    (it for it in _core.PACKINGS.values() if not it.lossy), key=lambda it: it.input_format == "fp8"
)


class Part(NamedTuple):
    """One of the tensors of a packed weight."""

    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


@dataclass(unsafe_hash=True)  # Paddle cannot trace a frozen one.
class Format:
    """How a weight is quantised, and for which activations it is packed. Make one with `of`."""

    weight_format: str
    input_format: str
    groupsize: int
    zero_points: bool
    packing: str  # The core's name for the layout.

    @classmethod
    def of(
        cls,
        weight_format: str = "int4",
        input_format: str | None = None,
        groupsize: int | None = None,
        zero_points: bool = False,
    ) -> "Format":
        """None stands for the weight format's usual activations, and its usual groupsize."""
        if not isinstance(groupsize, Integral | None):
            raise TypeError(f"groupsize must be an integer or None, not {excerpt(groupsize)}")
        size = None if groupsize is None else int(groupsize) or PER_CHANNEL
        if (type(weight_format), type(input_format), type(zero_points)) == (str, str, bool) and (
            stated := _BY_FIELDS.get((weight_format, input_format, size, zero_points))
        ):
            return stated  # Making one layer asks a dozen times.
        found, known = _FORMATS, ""
        for name, wanted in (
            ("weight_format", weight_format),
            ("input_format", input_format),
            ("groupsize", size),
            ("zero_points", zero_points),
        ):
            choices = list(dict.fromkeys(getattr(it, name) for it in found))
            chosen = choices[0] if wanted is None else wanted
            if chosen not in choices:
                raise InputError(
                    f"{name} is {excerpt(wanted)}, but{known} must be {_one_of(choices)}"
                )
            found = [it for it in found if getattr(it, name) == chosen]
            known += f"{' and' if known else ' with'} {name}={chosen!r}"
        return found[0]

    @property
    def has_free_scale_dtype(self) -> bool:
        """Whether `scale`, and zero points with it, may have any of `SCALE_DTYPES`."""
        return self.packing == "int4_fp8"

    @property
    def has_float_offsets(self) -> bool:
        """Whether `zero_points` holds what is added to the scaled weights."""
        return self.zero_points and self.has_free_scale_dtype

    @property
    def has_table_offsets(self) -> bool:
        """Whether layers and the released ops have that name for `group_scales`."""
        return self.packing == "mxfp4_fp8"

    def parts(self, shape: Sequence[int], scale_dtype: str = "float32") -> dict[str, Part]:
        """The tensors of a weight of the shape (K, N) or (E, K, N)."""
        parts = _core.PACKINGS[self.packing].parts(tuple(shape), self.groupsize, self.zero_points)
        is_free = self.has_free_scale_dtype
        return {
            name: Part(tuple(sizes), scale_dtype if is_free and name != "codes" else dtype)
            for name, (sizes, dtype) in parts.items()
        }

    def why_unsupported(self, shape: Sequence[int]) -> str | None:
        *experts, k, n = shape
        layout, count = ("offsets", experts[0]) if experts else ("dense", 1)
        op = _core.gemm_op(self.packing, self.groupsize, self.zero_points, layout, count)
        return _core.why_unsupported(op, n, k)

    def __str__(self) -> str:
        groups = f"in groups of {self.groupsize}" if self.groupsize > 0 else "per channel"
        zeros = " with zero points" * self.zero_points
        return f"{self.weight_format} {groups}{zeros}, for {self.input_format} x"


_FORMATS = [
    Format(it.weight_format, it.input_format, groupsize, zero_points, it.name)
    for it in _PACKINGS
    for groupsize in it.groupsizes
    for zero_points in (False, True)
    if not zero_points or groupsize in it.zero_point_groupsizes
]
_BY_FIELDS: dict[tuple[object, ...], Format] = {
    (it.weight_format, it.input_format, it.groupsize, it.zero_points): it
    for it in reversed(_FORMATS)
}


def formats() -> list[Format]:
    """Every combination that exists."""
    return list(_FORMATS)


def _one_of(choices: Iterable[object]) -> str:
    *first, last = map(repr, choices)
    return f"{', '.join(first)} or {last}" if first else last
