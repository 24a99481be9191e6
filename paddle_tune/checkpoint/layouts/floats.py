"""MXFP4 and block-scaled fp8, which are handed back as they are stored."""

import numpy as np

from paddle_tune.checkpoint.layouts.matrix import Matrix, finite
from paddle_tune.checkpoint.packing import length, scaled
from paddle_tune.checkpoint.scheme import FP8_BLOCK, MXFP4_GROUPSIZE, Scheme, Variant
from paddle_tune.checkpoint.tensors import BYTES, FLOATS, TensorFiles
from paddle_tune.checkpoint.weights import Weights
from paddle_tune.errors import InputError

_EXPONENTS = ("U8", "F8_E8M0")


class Mxfp4(Matrix):
    """Codes [N,K/2] and exponents [N,K/32], under compressed-tensors' or DeepSeek-V4's names."""

    def measure(self) -> tuple[int, int]:
        self.codes = self.first_of(".weight_packed", ".weight")
        self.exponents = self.first_of(".weight_scale", ".scale", ".weight_scale_inv")
        n, groups = self.shape(self.exponents, _EXPONENTS, None, None)
        self.shape(self.codes, BYTES, n, groups * MXFP4_GROUPSIZE // 2)
        return n, groups * MXFP4_GROUPSIZE

    def read(self, rows: slice, columns: slice, variant: Variant) -> Weights:
        codes = self.array(self.codes)[rows, scaled(columns, 2)]
        exponents = self.array(self.exponents)[rows, scaled(columns, MXFP4_GROUPSIZE)]
        return Weights(
            variant,
            length(rows),
            length(columns),
            codes.view(np.uint8).copy(),
            exponents.view(np.uint8).copy(),
            bias=self.vector(".bias", self.n, rows),
        )


class StackedMxfp4(Matrix):
    """One of gpt-oss's experts, whose tensors hold them all: codes are [E,N,K/32,16].

    With `phase` 0 or 1, it is the even rows (gate) or the odd ones (up).
    """

    def __init__(
        self, tensors: TensorFiles, name: str, expert: int = 0, phase: int | None = None
    ) -> None:
        self.expert, self.is_half = expert, phase is not None
        self.own_rows = slice(None) if phase is None else slice(phase, None, 2)
        super().__init__(tensors, name, Scheme("mxfp4"))

    def measure(self) -> tuple[int, int]:
        self.codes = self.first_of("_blocks", ".blocks")
        self.exponents = self.first_of("_scales", ".scales")
        self.bias = self.name.removesuffix("_weight") + "_bias"
        self.count, n, groups = self.shape(self.exponents, _EXPONENTS, None, None, None)
        self.shape(self.codes, BYTES, self.count, n, groups, MXFP4_GROUPSIZE // 2)
        self.shape(self.bias, FLOATS, self.count, n)
        return len(range(n)[self.own_rows]), groups * MXFP4_GROUPSIZE

    def read(self, rows: slice, columns: slice, variant: Variant) -> Weights:
        groups = scaled(columns, MXFP4_GROUPSIZE)
        codes, exponents, bias = (
            self.array(suffix)[self.expert, self.own_rows][rows]
            for suffix in (self.codes, self.exponents, self.bias)
        )
        return Weights(
            variant,
            length(rows),
            length(columns),
            codes[:, groups].view(np.uint8).copy().reshape(length(rows), -1),
            exponents[:, groups].view(np.uint8).copy(),
            bias=finite(bias.copy(), "bias"),
        )


class Fp8Block(Matrix):
    """e4m3 [N,K], and a factor for each block of 128 x 128."""

    def measure(self) -> tuple[int, int]:
        self.scales = self.first_of(".weight_scale_inv", ".weight_scale", ".scale")
        n, k = self.shape(".weight", ("F8_E4M3",), None, None)
        self.shape(self.scales, (*FLOATS, "F8_E8M0"), -(-n // FP8_BLOCK), -(-k // FP8_BLOCK))
        return n, k

    def read(self, rows: slice, columns: slice, variant: Variant) -> Weights:
        if length(rows) != self.n and length(rows) % FP8_BLOCK:
            raise InputError(
                f"a rank's share of {length(rows)} channels cuts its blocks of {FP8_BLOCK}; "
                "use a smaller tp"
            )
        scales = self.array(self.scales)[scaled(rows, FP8_BLOCK), scaled(columns, FP8_BLOCK)]
        weight = self.array(".weight")
        return Weights(
            variant,
            length(rows),
            length(columns),
            weight.view(np.uint8)[rows, columns].copy().view(weight.dtype),
            finite(scales.astype(np.float32), "scale"),
            bias=self.vector(".bias", self.n, rows),
        )
