"""From what the checkpoint reader gives, to packed weights."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from paddle_tune.checkpoint import PlainWeights
from paddle_tune.weights import Format, QuantizedWeight


def packing(
    plain: PlainWeights,
    input_format: str | None,
    round_small_groups: bool,
    source: Any,
    weight_type: type[QuantizedWeight] = QuantizedWeight,
    device: Any = None,
) -> Callable[[], QuantizedWeight]:
    """Does the host's part, and returns a function that does the device's.

    `source` is the checkpoint, of which each says only once that its activations differ.
    """
    variant = plain.variant
    if input_format is None:
        input_format = variant.input_format
        if variant.notice:
            _say_once(str(getattr(source, "folder", source)), variant.notice)
    format = Format.of(
        variant.format, input_format, variant.groupsize, plain.zero_points is not None
    )
    if variant.format == "fp8_block":  # It is stored as the kernels read it.
        return partial(
            weight_type.of, QuantizedWeight(format, plain.elements, plain.scales), device
        )
    arrays = [plain.elements, plain.scales, plain.zero_points, plain.channel_scale]
    return weight_type._packing_unpacked(format, arrays, device, round_small_groups)


@cache
def _say_once(folder: str, notice: str) -> None:
    warnings.warn(f"{folder}: {notice}", stacklevel=5)
