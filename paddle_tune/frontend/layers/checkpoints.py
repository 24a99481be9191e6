"""From what the checkpoint reader gives, to packed weights."""

import warnings
from functools import cache
from typing import Any

from paddle_tune.checkpoint import PlainWeights
from paddle_tune.weights import Format, QuantizedWeight


def packed(
    plain: PlainWeights,
    input_format: str | None,
    round_small_groups: bool,
    source: Any,
    weight_type: type[QuantizedWeight] = QuantizedWeight,
    device: Any = None,
) -> QuantizedWeight:
    """`source` is the checkpoint, of which each says only once that its activations differ."""
    variant = plain.variant
    if input_format is None:
        input_format = variant.input_format
        if variant.notice:
            _say_once(str(getattr(source, "folder", source)), variant.notice)
    if variant.format == "fp8_block":  # It is stored as the kernels read it.
        format = Format.of(variant.format, input_format)
        return weight_type.of(QuantizedWeight(format, plain.elements, plain.scales), device)
    return weight_type.pack(
        plain.elements,
        plain.scales,
        plain.zero_points,
        plain.channel_scale,
        weight_format=variant.format,
        groupsize=variant.groupsize,
        input_format=input_format,
        round_small_groups=round_small_groups,
        device=device,
    )


@cache
def _say_once(folder: str, notice: str) -> None:
    warnings.warn(f"{folder}: {notice}", stacklevel=4)
