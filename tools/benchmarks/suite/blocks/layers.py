"""A block's linear and MoE layers, as each contender runs them: from bfloat16 to bfloat16."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import torch

from paddle_tune.torch import ops

from .. import packing
from ..cases import Format
from ..combine import combine
from ..weights import DISTINCT_EXPERTS, Weights, two_to_a_byte
from . import glue
from .models import GROUPSIZE

Tensor = torch.Tensor
LayerWeights = Mapping[str, Weights]  # By layer. Each block gets its own copy.


class Layers(Protocol):
    def linear(self, name: str, block: int, x: Tensor) -> Tensor: ...

    def mlp(self, block: int, x: Tensor) -> Tensor: ...

    def moe(self, block: int, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor: ...


def unit_weights(experts: int, n: int, k: int) -> Weights:
    """They keep their input's size. Code -8 is left out: a mean would make all tokens alike."""
    leading = min(experts, DISTINCT_EXPERTS), n
    codes = torch.randint(1, 16, (*leading, k), dtype=torch.uint8, device="cuda")
    scales = (0.5 + torch.rand(*leading, k // GROUPSIZE, device="cuda")) / (4.5 * k**0.5)
    format, experts = Format("int4", "fp8", GROUPSIZE), experts if experts > 1 else 0
    return Weights(format, experts, two_to_a_byte(codes), scales.bfloat16())


class Ours:
    def __init__(self, weights: LayerWeights, blocks: int) -> None:
        self.copies = {
            name: [tuple(part.clone() for part in packing.tuples(it)[0]) for _ in range(blocks)]
            for name, it in weights.items()
        }

    def gemm(self, name: str, block: int, x: Tensor, x_scale: Tensor) -> Tensor:
        return ops.fp8int4_gemm(x, *self.copies[name][block], x_scale=x_scale, groupsize=GROUPSIZE)

    def linear(self, name: str, block: int, x: Tensor) -> Tensor:
        return self.gemm(name, block, *ops.quantize_fp8(x))

    def mlp(self, block: int, x: Tensor) -> Tensor:
        return self.gemm("down", block, *ops.swiglu_fp8(self.linear("gate_up", block, x)))

    def moe(self, block: int, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        gate_up, down = self.copies["gate_up"][block], self.copies["down"][block]
        return ops.moe(x, ids, shares, gate_up, down, groupsize=GROUPSIZE)


class Served:
    """The ops that take a QuantizedWeight, for either input format."""

    def __init__(self, weights: LayerWeights, blocks: int, input_format: str) -> None:
        self.copies: dict[str, list[Any]] = {}
        for name, it in weights.items():
            own = replace(it, format=it.format._replace(input_format=input_format))
            first = packing.objects(own)[0]
            parts = [{part: t.clone() for part, t in first.tensors.items()} for _ in range(blocks)]
            self.copies[name] = [ops.QuantizedWeight(first.format, **each) for each in parts]

    def linear(self, name: str, block: int, x: Tensor) -> Tensor:
        return ops.gemm(x, self.copies[name][block])

    def mlp(self, block: int, x: Tensor) -> Tensor:
        return ops.mlp(x, self.copies["gate_up"][block], self.copies["down"][block])

    def moe(self, block: int, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        return ops.moe(x, ids, shares, self.copies["gate_up"][block], self.copies["down"][block])


class Bfloat16:
    def __init__(self, weights: LayerWeights, blocks: int) -> None:
        self.copies = {
            name: [it.dequantized() for _ in range(blocks)] for name, it in weights.items()
        }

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
        return combine(rows, order.places, shares)
