"""The ops, on Paddle tensors. They run eagerly, under `paddle.jit.to_static` and in CUDA graphs."""

from paddle_tune.frontend.moe import Swiglu
from paddle_tune.ops._saving import keep_writing_ops
from paddle_tune.ops._shared import exported as _exported
from paddle_tune.ops._shared import shared as _ops

keep_writing_ops()

addmm = _exported(_ops.addmm)
fp8_gemm = _exported(_ops.fp8_gemm, whole=False)
fp8_grouped_gemm_contiguous = _exported(_ops.fp8_grouped_gemm_contiguous, whole=False)
fp8_grouped_gemm_masked = _exported(_ops.fp8_grouped_gemm_masked, whole=False)
fp8fp4_gemm = _exported(_ops.fp8fp4_gemm)
fp8fp4_grouped_gemm = _exported(_ops.fp8fp4_grouped_gemm)
fp8fp4_grouped_gemm_masked = _exported(_ops.fp8fp4_grouped_gemm_masked)
fp8int4_gemm = _exported(_ops.fp8int4_gemm)
fp8int4_grouped_gemm = _exported(_ops.fp8int4_grouped_gemm)
fp8int4_grouped_gemm_masked = _exported(_ops.fp8int4_grouped_gemm_masked)
fp8int4_rounded_gemm = _exported(_ops.fp8int4_rounded_gemm)
gather_rows = _exported(_ops.gather_rows)
matmul = _exported(_ops.matmul)
mixed_mm = _exported(_ops.mixed_mm)
moe = _exported(_ops.moe)
pack_int4 = _exported(_ops.pack_int4)
pack_mxfp4 = _exported(_ops.pack_mxfp4)
quantize_fp8 = _exported(_ops.quantize_fp8)
quantize_fp8_blocks = _exported(_ops.quantize_fp8_blocks)
quantize_int4 = _exported(_ops.quantize_int4)
round_int4 = _exported(_ops.round_int4)
shard_int4 = _exported(_ops.shard_int4)
swiglu_fp8 = _exported(_ops.swiglu_fp8)
unpack_int4 = _exported(_ops.unpack_int4)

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
