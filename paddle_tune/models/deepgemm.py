"""FastDeploy's list of DeepGEMM kernels to compile ahead of time."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Literal

from paddle_tune.models.feed_forward import SHARED_PREFIX, mlp
from paddle_tune.models.sharding import Layer, Model

Section = Literal["dense", "contiguous", "masked"]

_BLOCK_NS = (*range(16, 129, 8), 144, 160)
_MULTICASTS = ((1, True), (1, False), (2, True), (2, False))
_ASSUMED_SHARED_EXPERTS = 2  # FastDeploy's script assumes ERNIE's count.


def has_shared_experts(model: Model) -> bool:
    return any(weight.name.startswith(SHARED_PREFIX) for weight in model.weights)


def without_shared_experts(model: Model) -> Model:
    kept = (weight for weight in model.weights if not weight.name.startswith(SHARED_PREFIX))
    return replace(model, weights=tuple(kept))


def with_assumed_shared_experts(model: Model) -> Model:
    """Adds the shared experts that FastDeploy's script would, to a model with routed ones."""
    experts = [weight for weight in model.weights if weight.kind == "expert"]
    if not experts:
        return model
    hidden, width = experts[1].shape(tp=1)  # The first group's down projection.
    shared = mlp(SHARED_PREFIX, hidden, _ASSUMED_SHARED_EXPERTS * width)
    return replace(model, weights=(*model.weights, *shared))


def sections(model: Model, tp: int, ep: int | None) -> dict[Section, list[Layer]]:
    """Masked kernels are left out only for ep=1, as older scripts pass no ep and need them."""
    model.layers(tp, ep or 1)  # Refuses an ep that does not divide the experts.
    split = model.layers(tp)
    return {
        "dense": [layer for layer in split if layer.kind == "dense"],
        "contiguous": [layer for layer in split if layer.kind == "expert"],
        "masked": [layer for layer in model.layers() if layer.kind == "expert" and ep != 1],
    }


def lines(layers: dict[Section, list[Layer]]) -> Iterator[str]:
    total_experts = next((layer.experts for layer in layers["contiguous"]), 0)
    for section, members in layers.items():
        for tile, layer, multicast in product(_tiles(section), members, _MULTICASTS):
            block_m, block_n, stages = tile
            kernel = {
                "N": layer.n,
                "K": layer.k,
                "BLOCK_M": block_m,
                "BLOCK_N": block_n,
                "SWIZZLE_D_MODE": next((s for s in (128, 64, 32) if 2 * block_n % s == 0), 0),
                "BLOCK_N_PADDING": 0,
                "NUM_STAGES": stages,
                "NUM_TMA_MULTICAST": multicast[0],
                "IS_TMA_MULTICAST_ON_A": multicast[1],
                "IS_GROUPED_CONTIGUOUS": section == "contiguous",
                "IS_GROUPED_MASKED": section == "masked",
                "MOE_NUM_EXPERTS": layer.experts or total_experts,
            }
            yield json.dumps(kernel) + "\n"


def _tiles(section: Section) -> Iterator[tuple[int, int, int]]:
    block_ms = (128,) if section == "contiguous" else (64, 128, 256)
    for block_m, block_n in product(block_ms, _BLOCK_NS):
        if min(block_m, block_n) <= 128:
            for stages in range(4 if block_n in (96, 160) else 8, 2, -1):
                yield block_m, block_n, stages
