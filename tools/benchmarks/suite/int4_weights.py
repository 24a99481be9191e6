"""Random int4 weights, made on the GPU already packed, and decoded there for peers and checks."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from . import timing

ATOM = 16  # The packed layout is [N/16 strips][K/16 atoms][8 pairs of channels][16 values of K].


def _unzigzag(nibbles: torch.Tensor) -> torch.Tensor:
    return (nibbles >> 1) ^ -(nibbles & 1)


@dataclass(eq=False)
class Int4Weights:
    """A stack of matrices. A dense layer is a stack of one."""

    packed: torch.Tensor  # int8 [E, N/2, K]
    scale: torch.Tensor  # float16 [E, G, N], with values that bfloat16 holds too
    groupsize: int

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, pairs, k = self.packed.shape
        return experts, 2 * pairs, k

    @cached_property
    def copies(self) -> list[tuple[torch.Tensor, ...]]:
        """Of (packed, scale), as our grouped ops take them."""
        return timing.copies_of(self.packed, self.scale if self.groupsize > 0 else self.scale[:, 0])

    def _atoms(self) -> torch.Tensor:
        experts, n, k = self.shape
        return self.packed.view(experts, n // ATOM, k // ATOM, ATOM // 2, ATOM)

    def codes(self) -> torch.Tensor:
        """int8 [E, N, K], from -8 to 7."""
        pairs = self._atoms().transpose(2, 3).flatten(3).flatten(1, 2)
        return _unzigzag(torch.stack([pairs & 15, (pairs >> 4) & 15], 2)).view(self.shape)

    def spread(self, per_group: torch.Tensor, channels: torch.Tensor) -> torch.Tensor:
        """From [G, N] to float64 [channels, K]."""
        k = self.shape[2]
        span = self.groupsize if self.groupsize > 0 else k
        return per_group[:, channels].T.double().repeat_interleave(span, 1)[:, :k]

    def values(self, expert: int, channels: torch.Tensor) -> torch.Tensor:
        """The weights that the codes stand for: float64 [channels, K]."""
        pairs = self._atoms()[expert].transpose(1, 2)[channels // ATOM, channels % ATOM // 2]
        shifts = (4 * (channels % 2)).to(torch.int8)[:, None]
        codes = _unzigzag((pairs.flatten(1) >> shifts) & 15)
        return codes * self.spread(self.scale[expert], channels)


def rounded_values(values: torch.Tensor) -> torch.Tensor:
    """What round_int4 makes of float64 [channels, K]."""
    channel_scale = (values.abs().amax(1, keepdim=True) / 448).float().double()
    scaled = values / channel_scale
    # Not by a cast, which goes through float32 and so takes near ties for ties.
    step = torch.exp2((torch.frexp(scaled).exponent - 4).clamp(min=-9).double())
    return (scaled / step).round() * step * channel_scale


@lru_cache(2)
def random_weights(experts: int, n: int, k: int, groupsize: int) -> Int4Weights:
    """Every nibble is a valid code, so random bytes are uniform over all 16 values."""
    packed = torch.randint(-128, 128, (experts, n // 2, k), dtype=torch.int8, device="cuda")
    groups = -(-k // groupsize) if groupsize > 0 else 1
    scale = 0.01 + 0.02 * torch.rand(experts, groups, n, device="cuda")
    return Int4Weights(packed, scale.bfloat16().half(), groupsize)


def two_to_a_byte(nibbles: torch.Tensor) -> torch.Tensor:
    """Packs int8 values of 0 to 15 along K, with the lower K in the low nibble."""
    return nibbles[..., ::2] | (nibbles[..., 1::2] << 4)
