"""The int4 layouts of compressed-tensors, AWQ, GPTQ, ModelOpt and DeepSeek's W4AFP8."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paddle_tune.checkpoint.layouts.matrix import Int4Matrix
from paddle_tune.checkpoint.packing import pairs_along_k, pairs_of_values, scaled
from paddle_tune.checkpoint.scheme import ACTIVATION_ORDER, PER_CHANNEL
from paddle_tune.checkpoint.tensors import BYTES, FLOATS, Array
from paddle_tune.errors import InputError

_WORD = ("I32",)
_NIBBLES = 8  # In a word.
_AWQ_NIBBLE_OF_CHANNEL = (0, 4, 1, 5, 2, 6, 3, 7)
_DEEPSEEK_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class CompressedTensors(Int4Matrix):
    """Words [N,K/8] of q + 8, or int8 [N,K] of q. Zero points are packed along N."""

    def measure(self) -> tuple[int, int]:
        self.is_packed = self.has(".weight_packed")
        if self.is_packed:
            self.weight_suffix, self.coding = ".weight_packed", "plus_eight"
            n, k = self.shape(".weight_packed", _WORD, None, None)
            k = self._unpadded(n, k * _NIBBLES)
        else:
            n, k = self.shape(".weight", ("I8",), None, None)
        groups = self.group_count(k)
        self.shape(".weight_scale", FLOATS, n, groups)
        if self.scheme.asymmetric and self.is_packed:
            self.shape(".weight_zero_point", _WORD, -(-n // _NIBBLES), groups)
        elif self.scheme.asymmetric:
            self.shape(".weight_zero_point", ("I8",), n, groups)
        if self.has(".weight_g_idx"):
            _check_group_order(self, ".weight_g_idx", k)
        return n, k

    def _unpadded(self, n: int, padded_k: int) -> int:
        if not self.has(".weight_shape"):
            return padded_k
        self.shape(".weight_shape", ("I32", "I64"), 2)
        stated_n, k = map(int, self.array(".weight_shape"))
        if stated_n != n or not padded_k - _NIBBLES < k <= padded_k:
            raise InputError(
                f"its weight_shape is [{stated_n},{k}], but its 4-bit weights are [{n},{padded_k}]"
            )
        return k

    def pairs(self, stored: Array, rows: slice, columns: slice) -> Array:
        if self.is_packed:
            return pairs_along_k(stored[rows, scaled(columns, _NIBBLES)])
        return pairs_of_values(_in_range(stored[rows, columns], "weight"))

    def scales(self, rows: slice) -> Array:
        return self.array(".weight_scale")[rows].T

    def zeros(self, rows: slice) -> Array | None:
        if not self.scheme.asymmetric and not self.has(".weight_zero_point"):
            return None
        groups = self.group_count(self.k)
        if self.tensors.header(self.name + ".weight_zero_point").dtype == "I8":
            self.shape(".weight_zero_point", ("I8",), self.n, groups)
            return _in_range(self.array(".weight_zero_point")[rows].T, "weight_zero_point") + 8
        self.shape(".weight_zero_point", _WORD, self.n // _NIBBLES, groups)
        return _nibbles(self.array(".weight_zero_point")[scaled(rows, _NIBBLES)].T)


class Awq(Int4Matrix):
    """Words [K,N/8], whose nibbles hold channels 0, 2, 4, 6, 1, 3, 5, 7."""

    coding, weight_suffix, tile = "plus_eight", ".qweight", (1040, 512)

    def measure(self) -> tuple[int, int]:
        k, words = self.shape(".qweight", _WORD, None, None)
        self.shape(".scales", FLOATS, self.group_count(k), words * _NIBBLES)
        self.shape(".qzeros", _WORD, self.group_count(k), words)
        return words * _NIBBLES, k

    def pairs(self, stored: Array, rows: slice, columns: slice) -> Array:
        # A word's low half has the even channels, and its high half the odd ones.
        halves = np.array(stored[columns, scaled(rows, _NIBBLES)]).view(np.uint16)
        halves = np.ascontiguousarray(halves.T)
        even, odd = halves[0::2], halves[1::2]
        pairs = np.empty((len(even), 4, even.shape[1]), np.uint8)
        first = (even & 0x0F0F) | ((odd & 0x0F0F) << 4)  # Pairs 0 and 2.
        second = ((even >> 4) & 0x0F0F) | (odd & 0xF0F0)  # Pairs 1 and 3.
        pairs[:, 0], pairs[:, 1], pairs[:, 2], pairs[:, 3] = first, second, first >> 8, second >> 8
        return pairs.reshape(-1, even.shape[1])

    def scales(self, rows: slice) -> Array:
        return self.array(".scales")[:, rows]

    def zeros(self, rows: slice) -> Array:
        return _nibbles(self.array(".qzeros")[:, scaled(rows, _NIBBLES)], _AWQ_NIBBLE_OF_CHANNEL)


class Gptq(Int4Matrix):
    """Words [K/8,N]. Zero points are packed along N."""

    coding, weight_suffix, tile = "plus_eight", ".qweight", (528, 1024)

    def measure(self) -> tuple[int, int]:
        words, n = self.shape(".qweight", _WORD, None, None)
        k = words * _NIBBLES
        self.shape(".scales", FLOATS, self.group_count(k), n)
        self.shape(".qzeros", _WORD, self.group_count(k), -(-n // _NIBBLES))
        if self.has(".g_idx"):
            _check_group_order(self, ".g_idx", k)
            self.scheme = replace(self.scheme, reordered=False)
        return n, k

    def pairs(self, stored: Array, rows: slice, columns: slice) -> Array:
        return pairs_along_k(np.array(stored[scaled(columns, _NIBBLES), rows]).T)

    def scales(self, rows: slice) -> Array:
        return self.array(".scales")[:, rows]

    def zeros(self, rows: slice) -> Array:
        words = self.array(".qzeros")[:, scaled(rows, _NIBBLES)].view(np.uint32)
        if self.scheme.layout == "gptq":  # Version 1 subtracted this from the whole word.
            words = words + np.uint32(0x11111111)
        return _nibbles(words)


class ModelOpt(Int4Matrix):
    """Bytes [N/2,K], which are pairs already. weight_scale_2 is no factor of the weights."""

    def measure(self) -> tuple[int, int]:
        half_n, k = self.shape(".weight", BYTES, None, None)
        self.shape(".weight_scale", FLOATS, 2 * half_n, self.group_count(k))
        return 2 * half_n, k

    def pairs(self, stored: Array, rows: slice, columns: slice) -> Array:
        return stored[scaled(rows, 2), columns]

    def scales(self, rows: slice) -> Array:
        return self.array(".weight_scale")[rows].T


class DeepSeekW4AFP8(Int4Matrix):
    """Bytes [N,K/2]. weight_scale_inv multiplies, despite its name."""

    def measure(self) -> tuple[int, int]:
        n, half_k = self.shape(".weight", BYTES, None, None)
        self.shape(".weight_scale_inv", FLOATS, n, self.group_count(2 * half_k))
        return n, 2 * half_k

    def pairs(self, stored: Array, rows: slice, columns: slice) -> Array:
        return pairs_along_k(stored[rows, scaled(columns, 2)])

    def scales(self, rows: slice) -> Array:
        return self.array(".weight_scale_inv")[rows].T

    def x_scale(self) -> float | None:
        """It is stored under the projection's other name."""
        expert, _, projection = self.name.rpartition(".")
        twin = f"{expert}.{_DEEPSEEK_NAMES.get(projection, projection)}.input_scale"
        return self.positive_number(twin) if twin in self.tensors else super().x_scale()


def _nibbles(words: Array, order: Sequence[int] = range(_NIBBLES)) -> Array:
    """[G,N] from words [G,N/8]."""
    data = np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, 4)
    nibbles = np.empty((*words.shape, _NIBBLES), np.uint8)
    for channel, nibble in enumerate(order):
        nibbles[..., channel] = (data[..., nibble // 2] >> nibble % 2 * 4) & 0x0F
    return nibbles.reshape(len(words), -1)


def _in_range(values: Array, what: str) -> Array:
    if not -8 <= values.min() <= values.max() <= 7:
        raise InputError(
            f"its {what} holds values from {values.min()} to {values.max()}, "
            "which do not fit in 4 bits"
        )
    return values


def _check_group_order(matrix: Int4Matrix, suffix: str, k: int) -> None:
    matrix.shape(suffix, ("I32", "I64"), k)
    groupsize = k if matrix.scheme.groupsize == PER_CHANNEL else min(matrix.scheme.groupsize, k)
    if (matrix.array(suffix) != np.arange(k) // groupsize).any():
        raise InputError(ACTIVATION_ORDER)
