"""Random MXFP4 weights, made on the GPU already packed, and decoded there for peers and checks."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from . import int4_weights, timing
from .cases import Case
from .int4_weights import ATOM, Int4Weights

GROUPSIZE, BIAS = 32, 127
EXPONENTS = range(118, 123)
FIRST_EXPONENT = EXPONENTS[-1] - 14  # That of table 0: packing gives the largest the last table.
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def _codes(packed: torch.Tensor) -> torch.Tensor:
    """From [..., N/2, K] to int8 [..., N, K], as csrc/gemm/formats/mxfp4.h lays them out."""
    *experts, pairs, k = packed.shape
    words = packed.view(torch.int32).view(-1, k // ATOM, ATOM // 2, 4).transpose(1, 2)

    def code(odd: int, j: int) -> torch.Tensor:
        magnitude, sign = (words >> (4 * j + 16 * odd)) & 7, (words >> (8 * j + 7 - 4 * odd)) & 1
        return (magnitude + 8 * sign).to(torch.int8)

    channels = [torch.stack([code(odd, j) for j in range(4)], -1) for odd in range(2)]
    return torch.stack(channels, 2).reshape(*experts, 2 * pairs, k)


@dataclass(eq=False)
class Mxfp4Weights:
    """A stack of matrices. A dense layer is a stack of one."""

    packed: torch.Tensor  # int8 [E, N/2, K], with K a multiple of 64
    exponents: torch.Tensor  # uint8 [E, N, K/32], among EXPONENTS

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, pairs, k = self.packed.shape
        return experts, 2 * pairs, k

    @cached_property
    def copies(self) -> list[tuple[torch.Tensor, ...]]:
        """Of (packed, table offsets, scale), as our grouped ops take them."""
        offsets = (8 * (self.exponents - FIRST_EXPONENT)).unflatten(2, (-1, 2)).transpose(1, 2)
        scale = torch.full(
            self.shape[:2], 2.0 ** (FIRST_EXPONENT + 8 - BIAS), device=offsets.device
        )
        return timing.copies_of(self.packed, offsets.contiguous(), scale)

    def codes(self) -> torch.Tensor:
        return _codes(self.packed)

    def values(self, expert: int, channels: torch.Tensor) -> torch.Tensor:
        """The weights that the codes stand for: float64 [channels, K]."""
        table = torch.tensor([*E2M1, *(-it for it in E2M1)], device=self.packed.device).double()
        powers = 2.0 ** (self.exponents[expert, channels].double() - BIAS)
        codes = _codes(self.packed[expert])[channels]
        return table[codes.long()] * powers.repeat_interleave(GROUPSIZE, 1)


@lru_cache(2)
def random_weights(experts: int, n: int, k: int) -> Mxfp4Weights:
    packed = torch.randint(-128, 128, (experts, n // 2, k), dtype=torch.int8, device="cuda")
    shape = experts, n, k // GROUPSIZE
    bounds = EXPONENTS.start, EXPONENTS.stop
    return Mxfp4Weights(packed, torch.randint(*bounds, shape, dtype=torch.uint8, device="cuda"))


FourBitWeights = Int4Weights | Mxfp4Weights


def weights_of(case: Case, n: int, k: int) -> FourBitWeights:
    if case.has_mxfp4:
        return random_weights(case.groups, n, k)
    return int4_weights.random_weights(case.groups, n, k, case.groupsize)
