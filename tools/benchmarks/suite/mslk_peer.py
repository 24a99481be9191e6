"""MSLK's grouped kernel, which is CUTLASS's, on our own codes."""

from functools import lru_cache

import mslk  # noqa: F401  It registers torch.ops.mslk.
import torch

from . import timing
from .int4_weights import Int4Weights, two_to_a_byte

ERROR_BOUND = 6e-2  # It rounds the group scales to e4m3, and then the scaled weights.
LARGEST_GROUP_SCALE = 32  # Eight times this is within e4m3.


@lru_cache(1)
def copies_of(weights: Int4Weights) -> list[tuple[torch.Tensor, ...]]:
    """Of (weight, channel scale, group scale)."""
    channel_scale = weights.scale.float().amax(1) / LARGEST_GROUP_SCALE
    group_scale = (weights.scale / channel_scale[:, None]).to(timing.FP8)
    packed = two_to_a_byte(weights.codes() & 15)
    # It shuffles on the default stream, whichever is current.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.default_stream()):
        shuffled = list(map(torch.ops.mslk.preshuffle_i4, packed, group_scale))
    torch.cuda.synchronize()
    packed, group_scale = map(torch.stack, zip(*shuffled, strict=True))
    return timing.copies_of(packed, channel_scale, group_scale)


def gemm(
    x: torch.Tensor, x_scale: torch.Tensor, copy: tuple[torch.Tensor, ...], counts: torch.Tensor
) -> torch.Tensor:
    packed, channel_scale, group_scale = copy
    return torch.ops.mslk.f8i4bf16_shuffled_grouped(
        x, packed, x_scale.view(-1, 1), channel_scale, group_scale, counts
    )
