"""Copies views of a checkpoint's files to a device, through pinned memory that threads fill.

A copy straight from a file runs at the speed of one core's memcpy, a fraction of the link's.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from paddle_tune.weights.storage import Array

_SLAB_WORDS = 2**23  # 32 MiB. Always that, since torch keeps pinned memory of each size.
_LEAST_THREAD_WORDS = 2**18
_MOST_THREADS = 8


def stacked_on(device: Any, blocks: Sequence[Array]) -> torch.Tensor:
    """int32 matrices of one shape, as one tensor. The last copy is left on the current stream."""
    stack = torch.empty((len(blocks), *blocks[0].shape), dtype=torch.int32, device=device)
    rows, width = stack.flatten(0, 1), stack.shape[2]
    size = max(_SLAB_WORDS, width)
    for first in range(0, len(rows), size // width):
        place = rows[first : first + size // width]
        slab = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=stack.is_cuda)
        slab = slab[: place.numel()].view(place.shape)
        _fill(slab.numpy(), blocks, first)
        if stack.is_cuda:  # Frees the slab before this one, so that two are enough.
            torch.cuda.current_stream(stack.device).synchronize()
        place.copy_(slab, non_blocking=True)
        del slab
    return stack


def _fill(slab: Array, blocks: Sequence[Array], first: int) -> None:
    """With the blocks' rows from `first` on, counted through them all."""
    threads = min(max(slab.size // _LEAST_THREAD_WORDS, 1), _MOST_THREADS)
    step = -(-len(slab) // threads)

    def copy(start: int) -> None:
        stop = min(start + step, len(slab))
        while start < stop:
            index, row = divmod(first + start, len(blocks[0]))
            part = blocks[index][row : row + stop - start]
            slab[start : start + len(part)] = part
            start += len(part)

    run: Any = _pool(os.getpid()).map if threads > 1 else map
    list(run(copy, range(0, len(slab), step)))


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork keeps no thread."""
    return ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))))
