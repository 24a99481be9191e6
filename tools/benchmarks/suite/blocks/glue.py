"""The Triton kernels between a block's GEMMs. Each step is one plain launch, on bfloat16."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

EPSILON = 1e-5
COLUMNS = 1024  # Of one program, where a row needs no reduction.


@triton.jit
def _add_and_norm(
    update, residual, gain, total, normed, H: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr
):  # type: ignore[no-untyped-def]
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * H + columns, columns < H
    x = tl.load(update + at, inside, other=0.0).to(tl.float32)
    x += tl.load(residual + at, inside, other=0.0).to(tl.float32)
    tl.store(total + at, x, inside)
    factor = tl.rsqrt(tl.sum(x * x) / H + EPS)
    tl.store(normed + at, x * factor * tl.load(gain + columns, inside).to(tl.float32), inside)


def add_and_norm(
    update: torch.Tensor, residual: torch.Tensor, gain: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The new residual and its RMS norm."""
    total, normed = torch.empty_like(update), torch.empty_like(update)
    tokens, hidden = update.shape
    sizes = hidden, EPSILON, triton.next_power_of_2(hidden)
    _add_and_norm[(tokens,)](update, residual, gain, total, normed, *sizes, num_warps=8)
    return total, normed


@triton.jit
def _top_k(logits, ids, weights, E: tl.constexpr, K: tl.constexpr):  # type: ignore[no-untyped-def]
    token, experts, slots = tl.program_id(0), tl.arange(0, E), tl.arange(0, K)
    scores = tl.load(logits + token * E + experts).to(tl.float32)
    scores = tl.exp(scores - tl.max(scores))
    chosen, shares = tl.zeros([K], tl.int32), tl.zeros([K], tl.float32)
    for slot in tl.static_range(K):
        share, expert = tl.max(scores, 0, return_indices=True)
        chosen = tl.where(slots == slot, expert, chosen)
        shares = tl.where(slots == slot, share, shares)
        scores = tl.where(experts == expert, -1.0, scores)
    tl.store(ids + token * K + slots, chosen)
    tl.store(weights + token * K + slots, shares / tl.sum(shares))


def top_k(logits: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's experts, and the softmax over them. Both counts are powers of two."""
    tokens, experts = logits.shape
    ids = logits.new_empty(tokens, k, dtype=torch.int32)
    weights = logits.new_empty(tokens, k, dtype=torch.float32)
    _top_k[(tokens,)](logits, ids, weights, experts, k, num_warps=1)
    return ids, weights


@triton.jit
def _swiglu(gate_up, out, width, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, gates = columns < width, gate_up + 2 * row * width + columns
    gate = tl.load(gates, inside).to(tl.float32)
    up = tl.load(gates + width, inside).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, inside)


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _swiglu[(rows, triton.cdiv(width, COLUMNS))](gate_up, out, width, COLUMNS)
    return out


class Sorted(NamedTuple):
    """The tokens' choices as rows, in the order of their experts."""

    places: torch.Tensor  # [T, top_k]: each choice's row.
    tokens: torch.Tensor  # Each row's token.
    offsets: torch.Tensor  # [E+1]


@triton.jit(do_not_specialize=["count"])
def _sort(ids, places, tokens, offsets, count, K: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    expert, choices = tl.program_id(0), tl.arange(0, BLOCK)
    chosen = tl.load(ids + choices, choices < count, other=1 << 30)
    start = tl.sum((chosen < expert).to(tl.int32))
    tl.store(offsets + expert, start)
    own = chosen == expert
    rows = start + tl.cumsum(own.to(tl.int32), 0) - 1
    tl.store(places + choices, rows, own)
    tl.store(tokens + rows, choices // K, own)


def sort(ids: torch.Tensor, experts: int) -> Sorted:
    """A counting sort. Each expert's program reads all the ids, so none waits for another."""
    count = ids.numel()
    result = Sorted(torch.empty_like(ids), ids.new_empty(count), ids.new_empty(experts + 1))
    block = max(triton.next_power_of_2(count), 128)
    warps = min(block // 128, 32)
    _sort[(experts + 1,)](ids, *result, count, ids.shape[1], block, num_warps=warps)
    return result
