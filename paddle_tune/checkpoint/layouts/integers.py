"""The integer layouts of compressed-tensors, AWQ, GPTQ, ModelOpt and DeepSeek's W4AFP8."""

from collections.abc import Sequence

import numpy as np

from paddle_tune.checkpoint.layouts.matrix import ROUNDING_SCALARS, Matrix
from paddle_tune.checkpoint.packing import length, scaled, split_along_k, split_nibbles
from paddle_tune.checkpoint.plain import SYMMETRIC_ZERO, per_byte
from paddle_tune.checkpoint.tensors import BYTES, FLOATS, Array
from paddle_tune.errors import InputError
from paddle_tune.weights.stored_words import Block

SIGN_BITS = np.uint8(0x88)  # Flipping them turns two nibbles of two's complement into q + 8.
_WORD, _INDICES = ("I32",), ("I32", "I64")
_AWQ_NIBBLE_OF_CHANNEL = (0, 4, 1, 5, 2, 6, 3, 7)
_DEEPSEEK_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class _InWords(Matrix):
    @property
    def per_word(self) -> int:
        return 4 * per_byte(self.scheme.format)

    @property
    def has_blocks(self) -> bool:
        return self.weight != ".weight" and not self.scheme.reordered

    def check_group_index(self, k: int) -> None:
        if self.has(self.group_index):
            self.shape(self.group_index, _INDICES, k)

    def unpacked(self, words: Array, rows: slice, order: Sequence[int] = range(8)) -> Array | None:
        """Zero points [rows,G] from words [G,*] that hold those rows."""
        usual = b"\x88" if self.per_word == 8 else b"\x80"
        if not self.scheme.asymmetric and words.tobytes() == usual * words.nbytes:
            return None  # GPTQ stores them even so.
        data = np.ascontiguousarray(words).view(np.uint8)
        if self.per_word == 8:
            data = np.stack([data & 0x0F, data >> 4], axis=-1).reshape(len(words), -1, 8)
            data = data.take(order, axis=2)
        return data.reshape(len(words), -1).T[: length(rows)]


class CompressedTensors(_InWords):
    """Words along K of q + 8 or q + 128, with zero points packed along N; or int8 [N,K] of q."""

    harmless, group_index = ROUNDING_SCALARS, ".weight_g_idx"

    def measure(self) -> tuple[int, int]:
        if is_packed := self.has(".weight_packed"):
            self.weight, self.tile = ".weight_packed", None
            n, words = self.shape(self.weight, _WORD, None, None)
            k = words * self.per_word
        else:
            n, k = self.shape(self.weight, ("I8",), None, None)
        if self.has(".weight_shape"):
            self.shape(".weight_shape", _INDICES, 2)
            if (stated := self.array(".weight_shape").tolist()) != [n, k]:
                raise InputError(f"its weight_shape is {stated}, but its weights are {[n, k]}")
        self.check_scales(n, k)
        self.check_group_index(k)
        if self.scheme.asymmetric or self.has(".weight_zero_point"):
            dtype, *_ = self.tensors.header(self.full_name(".weight_zero_point"))
            self.packs_zeros = is_packed and dtype != "I8"
            dtypes, count = (_WORD, self.per_word) if self.packs_zeros else (("I8",), 1)
            self.shape(".weight_zero_point", dtypes, -(-n // count), self.group_count(k))
        return n, k

    def elements(self, stored: Array, rows: slice, columns: slice) -> Array:
        if self.weight == ".weight_packed":
            return np.ascontiguousarray(stored[rows]).view(np.uint8)[
                :, scaled(columns, self.per_word // 4)
            ]
        codes = self._unsigned(stored[rows, columns], "weight")
        return codes if self.per_word == 4 else codes[:, 0::2] | (codes[:, 1::2] << 4)

    def block(self, rows: slice, columns: slice) -> Block:
        return Block(self.array(self.weight)[rows, scaled(columns, self.per_word)], "plain")

    def zeros(self, rows: slice) -> Array | None:
        if not self.has(".weight_zero_point"):
            return None
        stored = self.array(".weight_zero_point")
        if self.packs_zeros:
            return self.unpacked(stored[scaled(rows, self.per_word)].T, rows)
        return self._unsigned(stored[rows], "weight_zero_point")

    def _unsigned(self, values: Array, what: str) -> Array:
        zero = SYMMETRIC_ZERO[self.scheme.format]
        if not -zero <= int(values.min()) <= int(values.max()) < zero:
            raise InputError(
                f"its {what} holds values from {values.min()} to {values.max()}, "
                "which do not fit in 4 bits"
            )
        codes: Array = values.view(np.uint8) + np.uint8(zero)
        return codes


class Awq(_InWords):
    """Words [K,N/8], whose nibbles hold channels 0, 2, 4, 6, 1, 3, 5, 7."""

    weight, scale, tile = ".qweight", ".scales", (1040, 1024)

    def measure(self) -> tuple[int, int]:
        k, words = self.shape(self.weight, _WORD, None, None)
        self.shape(self.scale, FLOATS, self.group_count(k), words * 8)
        self.shape(".qzeros", _WORD, self.group_count(k), words)
        return words * 8, k

    def elements(self, stored: Array, rows: slice, columns: slice) -> Array:
        halves = split_nibbles(stored[columns, scaled(rows, 8)])
        elements = np.empty((length(rows), length(columns) // 2), np.uint8)
        for channel, nibble in enumerate(_AWQ_NIBBLE_OF_CHANNEL):
            elements[channel::8] = halves[nibble % 2][:, nibble // 2 :: 4].T
        return elements

    def block(self, rows: slice, columns: slice) -> Block:
        return Block(self.array(self.weight)[columns, scaled(rows, 8)], "awq")

    def scales(self, rows: slice) -> Array:
        return self.array(self.scale)[:, rows].T

    def zeros(self, rows: slice) -> Array | None:
        words = self.array(".qzeros")[:, scaled(rows, 8)]
        return self.unpacked(words, rows, _AWQ_NIBBLE_OF_CHANNEL)


class Gptq(_InWords):
    """Words [K/8,N], or [K/4,N] with 8 bits. Zero points are packed along N."""

    weight, scale, group_index, tile = ".qweight", ".scales", ".g_idx", (528, 2048)

    def measure(self) -> tuple[int, int]:
        words, n = self.shape(self.weight, _WORD, None, None)
        k = words * self.per_word
        self.shape(self.scale, FLOATS, self.group_count(k), n)
        self.shape(".qzeros", _WORD, self.group_count(k), -(-n // self.per_word))
        self.check_group_index(k)
        return n, k

    def elements(self, stored: Array, rows: slice, columns: slice) -> Array:
        # The first copy ends the stride of a power of two, which would thrash the cache.
        tile = np.array(stored[scaled(columns, self.per_word), rows])
        return np.ascontiguousarray(tile.T).view(np.uint8)

    def block(self, rows: slice, columns: slice) -> Block:
        return Block(self.array(self.weight)[scaled(columns, self.per_word), rows], "gptq")

    def scales(self, rows: slice) -> Array:
        return self.array(self.scale)[:, rows].T

    def zeros(self, rows: slice) -> Array | None:
        words = self.array(".qzeros")[:, scaled(rows, self.per_word)].view(np.uint32)
        if self.scheme.layout == "gptq":  # Version 1 subtracted this from the whole word.
            words = words + np.uint32(0x11111111 if self.per_word == 8 else 0x01010101)
        return self.unpacked(words, rows)


class ModelOpt(Matrix):
    """Bytes [N/2,K], with an even channel in the low nibble."""

    harmless = ROUNDING_SCALARS

    def measure(self) -> tuple[int, int]:
        if self.scheme.activations == "fp8":  # TensorRT-LLM rounds the weights to fp8 by it.
            self.harmless = (*ROUNDING_SCALARS, ".weight_scale_2")
        half_n, k = self.shape(self.weight, BYTES, None, None)
        self.shape(self.scale, FLOATS, 2 * half_n, self.group_count(k))
        return 2 * half_n, k

    def elements(self, stored: Array, rows: slice, columns: slice) -> Array:
        pairs = stored[scaled(rows, 2), columns].view(np.uint8) ^ SIGN_BITS
        return np.stack(split_along_k(pairs), axis=1).reshape(length(rows), -1)


class DeepSeekW4AFP8(Matrix):
    """Bytes [N,K/2]. weight_scale_inv multiplies, despite its name."""

    harmless, scale = ROUNDING_SCALARS, ".weight_scale_inv"

    def measure(self) -> tuple[int, int]:
        n, half_k = self.shape(self.weight, BYTES, None, None)
        self.shape(self.scale, FLOATS, n, self.group_count(2 * half_k))
        expert, _, projection = self.name.rpartition(".")
        # x's scale is stored under the projection's other name.
        self.twin = f"{expert}.{_DEEPSEEK_NAMES.get(projection, projection)}.input_scale"
        if self.twin in self.tensors:
            self.claimed.add(self.twin)
        return n, 2 * half_k

    def elements(self, stored: Array, rows: slice, columns: slice) -> Array:
        return super().elements(stored, rows, columns) ^ SIGN_BITS

    def x_scale(self) -> float | None:
        return self.positive_number(self.twin) if self.twin in self.tensors else super().x_scale()
