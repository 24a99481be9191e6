"""Our packed int4 layout, made from stored nibbles without unpacking them.

"Pairs" are uint8 [N/2,K]: the low nibble is an even channel's, and the high one the next's.
The arithmetic is on 64-bit words, sixteen weights at a time.
"""

from typing import Any, Literal

import numpy as np

from paddle_tune.checkpoint.tensors import Array
from paddle_tune.errors import InputError, excerpt
from paddle_tune.store.cell import SIZE_MULTIPLE

Axis = Literal["n", "k"]
Coding = Literal["twos_complement", "plus_eight", "sign_magnitude"]

ATOM = SIZE_MULTIPLE  # An atom is 16 channels by 16 of K, in 128 bytes.


def each_byte(value: int) -> np.uint64:
    return np.uint64(0x0101010101010101 * value)


_ONE, _THREE, _FOUR = np.uint64(1), np.uint64(3), np.uint64(4)
_LOW, _HIGH, _UNITS = each_byte(0x0F), each_byte(0xF0), each_byte(0x11)


def shard_int4(weight: Array, split: Axis, parts: int, index: int) -> Array:
    """Part `index` of packed int8 [...,N/2,K], cut into `parts` along "n" or "k", as a copy.

    Slicing the array along K gives garbage, since its shape is not its order in memory.
    """
    if not isinstance(weight, np.ndarray) or weight.dtype != np.int8:
        found = getattr(weight, "dtype", type(weight).__name__)
        raise TypeError(f"weight must be a NumPy array of packed int8, not {found}")
    atoms, shape = atoms_of_shard(weight, split, parts, index)
    shard: Array = atoms.copy().reshape(shape)
    return shard


def atoms_of_shard(weight: Any, split: Axis, parts: int, index: int) -> tuple[Any, list[int]]:
    """For any framework's tensor: a view of a shard's bytes, and the shape that they then take."""
    if weight.ndim < 2 or 2 * weight.shape[-2] % ATOM or weight.shape[-1] % ATOM:
        raise InputError(
            f"weight has the shape {list(weight.shape)}, "
            f"but must be [...,N/2,K] with N and K multiples of {ATOM}"
        )
    check_split(split)
    check_rank("index", index, parts=parts)
    *stack, half_n, k = weight.shape
    n = 2 * half_n
    rows = share("N", n, parts, index, "parts") if split == "n" else slice(0, n)
    columns = share("K", k, parts, index, "parts") if split == "k" else slice(0, k)
    atoms = weight.reshape([*stack, n // ATOM, k // ATOM, ATOM * ATOM // 2])
    part = atoms[..., scaled(rows, ATOM), scaled(columns, ATOM), :]
    return part, [*stack, length(rows) // 2, length(columns)]


def check_split(split: str) -> None:
    if split not in ("n", "k"):
        raise InputError(f'split is {excerpt(split)}; use "n" or "k"')


def check_rank(name: str, rank: int, **sizes: int) -> None:
    ranks = 1
    for size_name, size in sizes.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise InputError(f"{size_name} must be a whole number from 1 up, not {excerpt(size)}")
        ranks *= size
    if not isinstance(rank, int | np.integer) or not 0 <= rank < ranks:
        raise InputError(f"{name} is {excerpt(rank)}, but must be from 0 to {ranks - 1}")


def share(side: str, size: int, parts: int, index: int, name: str = "tp") -> slice:
    """An equal part of N or K, which our ops need in whole atoms."""
    if size % ATOM or size // ATOM % parts:
        fewer = range(1, min(parts, size // ATOM + 1))
        working = [it for it in fewer if size % (it * ATOM) == 0]
        if not working:
            raise InputError(f"{side}={size} is not a multiple of {ATOM}")
        raise InputError(
            f"{name}={parts} does not cut {side}={size} into multiples of {ATOM}; "
            f"{name}={working[-1]} does"
        )
    return slice(size // parts * index, size // parts * (index + 1))


def scaled(part: slice, unit: int) -> slice:
    """The units that hold a range of elements."""
    return slice(part.start // unit, -(-part.stop // unit))


def length(part: slice) -> int:
    return int(part.stop - part.start)


def words(data: Array) -> Array:
    return np.ascontiguousarray(data).view(np.uint64)


def split_nibbles(rows: Array) -> tuple[Array, Array]:
    """From bytes [N,C]: the pairs [N/2,C] of their low nibbles, and those of their high ones."""
    even, odd = words(rows[0::2]), words(rows[1::2])
    low = (even & _LOW) | ((odd & _LOW) << _FOUR)
    high = ((even >> _FOUR) & _LOW) | (odd & _HIGH)
    return low.view(np.uint8), high.view(np.uint8)


def pairs_along_k(rows: Array) -> Array:
    """From [N,K/2] bytes, or wider words, that hold K in order from the lowest nibble."""
    low, high = split_nibbles(rows)
    pairs = high.astype(np.uint16)
    pairs <<= 8
    pairs |= low
    return pairs.view(np.uint8)


def pairs_of_values(values: Array) -> Array:
    """From int8 [N,K], in two's complement."""
    even, odd = words(values[0::2]), words(values[1::2])
    pairs: Array = (even & _LOW) | ((odd & _LOW) << _FOUR)
    return pairs.view(np.uint8)


def place(pairs: Array, coding: Coding, weight: Array, rows: slice, columns: slice) -> None:
    """Writes pairs into these rows and columns of a packed weight."""
    run = np.dtype((np.void, ATOM))  # A pair's 16 of K move as one element.
    atoms = weight.reshape(-1, weight.shape[1] // ATOM, ATOM // 2 * ATOM).view(run)
    codes = _zigzag(words(pairs), coding).view(run).reshape(length(rows) // ATOM, ATOM // 2, -1)
    atoms[scaled(rows, ATOM), scaled(columns, ATOM)] = codes.transpose(0, 2, 1)


def _zigzag(nibbles: Array, coding: Coding) -> Array:
    """0, -1, 1, -2 ... -8 become 0, 1, 2, 3 ... 15."""
    negative = (nibbles >> _THREE) & _UNITS
    magnitude = nibbles & each_byte(0x77)
    codes: Array = magnitude << _ONE
    if coding == "sign_magnitude":
        codes -= negative & ((magnitude + each_byte(0x77)) >> _THREE)  # Minus zero is zero.
        return codes
    if coding == "plus_eight":
        negative ^= _UNITS
    codes ^= (negative << _FOUR) - negative
    return codes
