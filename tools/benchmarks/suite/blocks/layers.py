"""A block's linear and MoE layers, as each contender runs them: from bfloat16 to bfloat16."""

from collections.abc import Mapping
from typing import Protocol

import torch

from paddle_tune.torch import ops

from ..int4_weights import Int4Weights
from . import glue
from .models import GROUPSIZE

Tensor = torch.Tensor
Weights = Mapping[str, Int4Weights]  # By layer. Each block gets its own copy.


class Layers(Protocol):
    def linear(self, name: str, block: int, x: Tensor) -> Tensor: ...

    def mlp(self, block: int, x: Tensor) -> Tensor: ...

    def moe(self, block: int, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor: ...


def unit_weights(experts: int, n: int, k: int) -> Int4Weights:
    """They keep their input's size. Code -8 is left out: a mean would make all tokens alike."""
    low, high = torch.randint(15, (2, experts, n // 2, k), dtype=torch.uint8, device="cuda")
    scale = (0.5 + torch.rand(experts, k // GROUPSIZE, n, device="cuda")) / (4.5 * k**0.5)
    return Int4Weights((low | high << 4).view(torch.int8), scale.bfloat16().half(), GROUPSIZE)


def _copies(stack: Tensor, blocks: int) -> list[Tensor]:
    return [stack.squeeze(0).clone() for _ in range(blocks)]


class Ours:
    def __init__(self, weights: Weights, blocks: int) -> None:
        self.copies = {
            name: list(zip(_copies(it.packed, blocks), _copies(it.scale, blocks), strict=True))
            for name, it in weights.items()
        }

    def gemm(self, name: str, block: int, x: Tensor, x_scale: Tensor) -> Tensor:
        return ops.fp8int4_gemm(x, *self.copies[name][block], x_scale=x_scale, groupsize=GROUPSIZE)

    def linear(self, name: str, block: int, x: Tensor) -> Tensor:
        return self.gemm(name, block, *ops.quantize_fp8(x))

    def down(self, block: int, gate_up: Tensor) -> Tensor:
        return self.gemm("down", block, *ops.swiglu_fp8(gate_up))

    def mlp(self, block: int, x: Tensor) -> Tensor:
        return self.down(block, self.linear("gate_up", block, x))

    def moe(self, block: int, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        gate_up, down = self.copies["gate_up"][block], self.copies["down"][block]
        return ops.moe(x, ids, shares, gate_up, down, groupsize=GROUPSIZE)


def _dequantised(weights: Int4Weights) -> Tensor:
    codes = weights.codes().unflatten(2, (-1, GROUPSIZE))
    return (codes * weights.scale.mT.bfloat16()[..., None]).flatten(2).contiguous()


class Bfloat16:
    def __init__(self, weights: Weights, blocks: int) -> None:
        self.copies = {name: _copies(_dequantised(it), blocks) for name, it in weights.items()}

    def linear(self, name: str, block: int, x: Tensor) -> Tensor:
        return torch.mm(x, self.copies[name][block].T)

    def mlp(self, block: int, x: Tensor) -> Tensor:
        return self.linear("down", block, glue.swiglu(self.linear("gate_up", block, x)))

    def moe(self, block: int, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        gate_up, down = self.copies["gate_up"][block], self.copies["down"][block]
        order = glue.sort(ids, len(down))
        ends = order.offsets[1:]
        rows = torch._grouped_mm(x.index_select(0, order.tokens), gate_up.mT, offs=ends)
        rows = torch._grouped_mm(glue.swiglu(rows), down.mT, offs=ends)
        return glue.combine(rows, order.places, shares)
