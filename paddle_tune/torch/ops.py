"""The ops, on torch tensors. They run eagerly, under `torch.compile` and in CUDA graphs."""

from paddle_tune.frontend.moe import Swiglu
from paddle_tune.torch._shared import shared as _ops

addmm = _ops.addmm
fp8_gemm = _ops.fp8_gemm
fp8_grouped_gemm_contiguous = _ops.fp8_grouped_gemm_contiguous
fp8_grouped_gemm_masked = _ops.fp8_grouped_gemm_masked
fp8fp4_gemm = _ops.fp8fp4_gemm
fp8fp4_grouped_gemm = _ops.fp8fp4_grouped_gemm
fp8fp4_grouped_gemm_masked = _ops.fp8fp4_grouped_gemm_masked
fp8int4_gemm = _ops.fp8int4_gemm
fp8int4_grouped_gemm = _ops.fp8int4_grouped_gemm
fp8int4_grouped_gemm_masked = _ops.fp8int4_grouped_gemm_masked
fp8int4_rounded_gemm = _ops.fp8int4_rounded_gemm
gather_rows = _ops.gather_rows
matmul = _ops.matmul
mixed_mm = _ops.mixed_mm
moe = _ops.moe
pack_int4 = _ops.pack_int4
pack_mxfp4 = _ops.pack_mxfp4
quantize_fp8 = _ops.quantize_fp8
quantize_fp8_blocks = _ops.quantize_fp8_blocks
quantize_int4 = _ops.quantize_int4
round_int4 = _ops.round_int4
shard_int4 = _ops.shard_int4
swiglu_fp8 = _ops.swiglu_fp8
unpack_int4 = _ops.unpack_int4

__all__ = [
    "Swiglu",
    "addmm",
    "fp8_gemm",
    "fp8_grouped_gemm_contiguous",
    "fp8_grouped_gemm_masked",
    "fp8fp4_gemm",
    "fp8fp4_grouped_gemm",
    "fp8fp4_grouped_gemm_masked",
    "fp8int4_gemm",
    "fp8int4_grouped_gemm",
    "fp8int4_grouped_gemm_masked",
    "fp8int4_rounded_gemm",
    "gather_rows",
    "matmul",
    "mixed_mm",
    "moe",
    "pack_int4",
    "pack_mxfp4",
    "quantize_fp8",
    "quantize_fp8_blocks",
    "quantize_int4",
    "round_int4",
    "shard_int4",
    "swiglu_fp8",
    "unpack_int4",
]
