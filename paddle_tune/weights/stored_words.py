"""Integer elements that still lie in a checkpoint's files, for a GPU to put in order."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from paddle_tune.weights.storage import Array

# With 4 bits: [N,K/8]; GPTQ's [K/8,N]; and AWQ's [K,N/8], with channels 0, 2, 4, 6, 1, 3, 5, 7.
Order: TypeAlias = Literal["plain", "gptq", "awq"]
_WORDS_BETWEEN_TOUCHES = 256  # Enough of them that NumPy releases the GIL for one expert.


class Block(NamedTuple):
    """Some channels' int32 words, as a view of the file."""

    words: Array
    order: Order


class StoredWords:
    """Stands for uint8 elements of this shape, which its blocks fill in turn."""

    dtype = np.dtype(np.uint8)

    def __init__(self, blocks: Sequence[Block], shape: tuple[int, ...]) -> None:
        self.blocks, self.shape = blocks, shape

    @classmethod
    def joined(cls, parts: Sequence["StoredWords"], shape: tuple[int, ...]) -> "StoredWords":
        return cls([block for it in parts for block in it.blocks], shape)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        parts = [in_plain_order(np.array(it.words[None]), it.order).ravel() for it in self.blocks]
        return np.concatenate(parts).view(np.uint8).reshape(self.shape)

    def shape_only(self) -> Array:
        """For what reads no element."""
        return np.broadcast_to(np.uint8(0), self.shape)

    def read_pages(self) -> None:
        """So that this thread waits for the disk and the page faults, and not the uploading one."""
        for block in self.blocks:
            block.words[:, ::_WORDS_BETWEEN_TOUCHES].max()

    def runs(self) -> list[tuple[Order, list[Array]]]:
        """Neighbours of one order and shape, such as all experts, can be put in order at once."""
        runs = groupby(self.blocks, lambda it: (it.order, it.words.shape))
        return [(order, [it.words for it in run]) for (order, _), run in runs]


def in_plain_order(stack: Any, order: Order) -> Any:
    """A view of an array or tensor of blocks that flattens to plain words. It overwrites AWQ's."""
    if order != "awq":
        return stack if order == "plain" else stack.swapaxes(1, 2)
    count, k, width = stack.shape
    # Transposes each 8 by 8 nibbles, by exchanging corners of 1, 2 and 4.
    for size, mask in (1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF):
        pairs = stack.reshape(-1, 2, size * width)
        upper, lower = pairs[:, 0], pairs[:, 1]
        changed = upper >> 4 * size
        changed ^= lower
        changed &= mask
        lower ^= changed
        changed <<= 4 * size
        upper ^= changed
        del changed  # Or the next would lie beside it.
    # Row 4b + a of each eight now holds channel 2a + b.
    return stack.reshape(count, k // 8, 2, 4, width).swapaxes(1, 4).swapaxes(2, 3)
