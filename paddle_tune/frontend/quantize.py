"""Quantising, packing and cutting weights, and casting activations to fp8."""

import warnings
from typing import Any

from paddle_tune.checkpoint.packing import Axis, atoms_of_shard
from paddle_tune.errors import excerpt
from paddle_tune.frontend.base import OpsBase, Tensor

_SMALLEST_NORMAL_FLOAT16 = 2.0**-14
_INT4_OPS = {"absmax": "quantize_int4", "mse": "quantize_int4_mse"}


class QuantizeOps(OpsBase[Tensor]):
    def quantize_int4(
        self,
        w: Tensor,
        groupsize: int = -1,
        scale_dtype: Any = "float16",
        *,
        method: str = "absmax",
    ) -> tuple[Tensor, Tensor]:
        """Float weights [K,N] or [E,K,N] to packed weights (int8 [...,N/2,K]) and their scale.

        The scale is [...,N] per channel, or [...,ceil(K/groupsize),N] for a groupsize of 32, 64 or
        128. The method "absmax" makes it absmax / 7. "mse" also uses -8, and searches for the
        scale, of either sign, that leaves the least squared error. The work is done on the host,
        and the results are on the device of `w`.
        """
        if self.checked.text("method", method) not in _INT4_OPS:
            raise ValueError(f"method must be absmax or mse, not {excerpt(method)}")
        weight, scale = self.call(_INT4_OPS[method], w, scale_dtype, groupsize)
        return weight, scale

    def quantize_with_float16_scales(
        self, w: Tensor, groupsize: int, method: str = "absmax"
    ) -> tuple[Tensor, Tensor]:
        """For callers who have no other scale_dtype. A trained layer may have dead channels."""
        try:
            return self.quantize_int4(w, groupsize, method=method)
        except ValueError as error:
            if "underflows" not in str(error):
                raise
            weight, scale = self.quantize_int4(w, groupsize, "float32", method=method)
            if scale.abs().max() < _SMALLEST_NORMAL_FLOAT16:
                raise ValueError(
                    "the weights are too small for float16 scales; scale them up"
                ) from None
        warnings.warn(
            "some weights below 3e-6 underflow float16 scales, and may be lost", stacklevel=3
        )
        return weight, scale.half()

    def pack_int4(self, q: Tensor) -> Tensor:
        """Quantised weights (int8 [K,N] or [E,K,N], -8 to 7) to packed ones (int8 [...,N/2,K])."""
        return self.call("pack_int4", q)[0]

    def unpack_int4(self, weight: Tensor) -> Tensor:
        """The inverse of `pack_int4`."""
        return self.call("unpack_int4", weight)[0]

    def shard_int4(self, weight: Tensor, split: Axis, parts: int, index: int) -> Tensor:
        """Part `index` of packed int8 [...,N/2,K], cut into `parts` along "n" or "k", as a copy.

        Slicing the tensor gives garbage, since its shape is not its order in memory.
        """
        if (dtype := self.dtype_of(self.checked.tensor("weight", weight))) != "int8":
            raise TypeError(f"weight must be packed int8, not {dtype}")
        if not self.framework.can_wait(weight):
            weight = weight.clone()  # A traced reshape may ignore strides.
        atoms, shape = atoms_of_shard(weight, split, parts, index)
        shard: Tensor = atoms.clone().reshape(shape)
        return shard

    def round_int4(self, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Packed weights and their scale [ceil(K/128),N] to the `w` of `fp8int4_rounded_gemm`.

        That is (codes, tables, channel_scale), which only that op reads, and of which none may be
        sliced: cut the inputs instead. Each weight becomes the e4m3 value nearest to
        q * scale / channel_scale, and a channel's largest becomes 448. This loses accuracy.
        """
        codes, tables, channel_scale = self.call("round_int4", weight, scale)
        return codes, tables, channel_scale

    def pack_mxfp4(
        self, codes: Tensor, exponents: Tensor, *, round_small_groups: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """MXFP4 as checkpoints store it, uint8 [...,N,K/2] and [...,N,K/32], to the ops' `w`.

        That is (weight, table_offsets, scale), of which none may be sliced: cut the inputs instead.
        A channel whose exponents differ by more than 14 is refused, unless `round_small_groups`
        allows rounding its smallest scale groups.
        """
        weight, table_offsets, scale = self.call("pack_mxfp4", codes, exponents, round_small_groups)
        return weight, table_offsets, scale

    def quantize_fp8(self, x: Tensor, groupsize: int = -1) -> tuple[Tensor, Tensor]:
        """Activations [...,K] to float8_e4m3fn and float32 scales of absmax / 448.

        The scales are [...] per token, or [...,ceil(K/128)] for a groupsize of 128.
        """
        out, scales = self.call("quantize_fp8", x, groupsize)
        return out, scales

    def quantize_fp8_blocks(self, w: Tensor) -> tuple[Tensor, Tensor]:
        """Weights [...,N,K] to float8_e4m3fn and a float32 scale for each block of 128 by 128.

        The pair is the rhs of the block-scaled GEMMs. The work is done on the host.
        """
        out, scales = self.call("quantize_fp8_blocks", w)
        return out, scales
