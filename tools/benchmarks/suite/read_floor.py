"""A kernel that only reads the weights, launched plainly: what no GEMM could beat by much."""

import torch
import triton
import triton.language as tl

WORDS = 4096


@triton.jit
def _read(words, sink, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(words + at, mask=at < count, other=0, eviction_policy="evict_first")
    tl.store(sink + at % BLOCK, values, mask=values == 0x5EED5EED)  # Keeps the loads alive.


def read(weight: torch.Tensor, sink: torch.Tensor) -> None:
    words = weight.view(torch.int32)
    _read[(triton.cdiv(words.numel(), WORDS),)](words, sink, words.numel(), WORDS, num_warps=8)
