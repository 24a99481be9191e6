"""Quantising, packing and cutting weights, and casting activations to fp8."""

from typing import Any

from paddle_tune.errors import excerpt
from paddle_tune.frontend.activations import PLAIN_SWIGLU, Swiglu, swiglu_attributes
from paddle_tune.frontend.base import OpsBase, Tensor
from paddle_tune.weights.tiles import int4_shard, tiled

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
        """Float weights [K,N] or [E,K,N] to packed weights for fp8 activations, and their scale.

        The scale is [...,N] per channel, or [...,ceil(K/groupsize),N] for a groupsize of 32, 64 or
        128. The method "absmax" makes it absmax / 7. "mse" also uses -8, and searches for the
        scale, of either sign, that leaves the least squared error. The work is done on the host,
        and the results are on the device of `w`. "absmax" rounds half away from zero. A scale that
        `scale_dtype` cannot hold is an error.
        """
        if self.checked.text("method", method) not in _INT4_OPS:
            raise ValueError(f"method must be absmax or mse, not {excerpt(method)}")
        weight, scale = self.call(_INT4_OPS[method], w, scale_dtype, groupsize)
        return tiled(weight, "int4_fp8"), scale

    def pack_int4(self, q: Tensor) -> Tensor:
        """Quantised weights (int8 [K,N] or [E,K,N], -8 to 7) to packed ones."""
        return tiled(self.call("pack_int4", q)[0], "int4_fp8")

    def unpack_int4(self, weight: Tensor) -> Tensor:
        """The inverse of `pack_int4`."""
        return self.call("unpack_int4", self._codes("weight", weight))[0]

    def shard_int4(self, weight: Tensor, split: str, parts: int, index: int) -> Tensor:
        """Part `index` of packed int4, cut into `parts` along "n" or "k", as a copy."""
        if (dtype := self.storage.dtype_of(self._codes("weight", weight))) != "int8":
            raise TypeError(f"weight must be packed int8, not {dtype}")
        if not self.framework.can_wait(weight):
            weight = weight.clone()  # A traced reshape may ignore strides.
        view, shape = int4_shard(weight, split, parts, index)
        shard: Tensor = view.clone().reshape(shape)
        return shard

    def round_int4(self, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Packed weights and their scale [ceil(K/128),N] to the `w` of `fp8int4_rounded_gemm`.

        That is (codes, tables, channel_scale), which only that op reads. Each weight becomes the
        e4m3 value nearest to q * scale / channel_scale, and a channel's largest becomes 448. This
        loses accuracy.
        """
        codes, tables, channel_scale = self.call("round_int4", self._codes("weight", weight), scale)
        return tiled(codes, "int4_rounded"), tables, channel_scale

    def pack_mxfp4(
        self, codes: Tensor, exponents: Tensor, *, round_small_groups: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """MXFP4 as checkpoints store it, uint8 [...,N,K/2] and [...,N,K/32], to the ops' `w`.

        That is (weight, table_offsets, scale). A channel whose exponents differ by more than 14 is
        refused, unless `round_small_groups` allows rounding its smallest scale groups.
        """
        weight, table_offsets, scale = self.call("pack_mxfp4", codes, exponents, round_small_groups)
        return tiled(weight, "mxfp4_fp8"), table_offsets, scale

    def quantize_fp8(self, x: Tensor, groupsize: int = -1) -> tuple[Tensor, Tensor]:
        """Activations [...,K] to float8_e4m3fn and float32 scales of absmax / 448.

        The scales are [...] per token, or [...,ceil(K/128)] for a groupsize of 128.
        """
        out, scales = self.call("quantize_fp8", x, groupsize)
        return out, scales

    def swiglu_fp8(
        self, x: Tensor, groupsize: int = -1, *, activation: Swiglu = PLAIN_SWIGLU
    ) -> tuple[Tensor, Tensor]:
        """silu(first half) * second half of x [...,2I], quantised as `quantize_fp8` does."""
        out, scales = self.call("swiglu_fp8", x, groupsize, *swiglu_attributes(activation))
        return out, scales

    def quantize_fp8_blocks(self, w: Tensor) -> tuple[Tensor, Tensor]:
        """Weights [...,N,K] to float8_e4m3fn and a float32 scale for each block of 128 by 128.

        The pair is the rhs of the block-scaled GEMMs. The work is done on the host.
        """
        out, scales = self.call("quantize_fp8_blocks", w)
        return out, scales
