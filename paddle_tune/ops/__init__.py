"""The ops, on Paddle tensors. They run eagerly, under `paddle.jit.to_static` and in CUDA graphs."""

from paddle_tune.ops._fp8_block import (
    fp8_gemm,
    fp8_grouped_gemm_contiguous,
    fp8_grouped_gemm_masked,
)
from paddle_tune.ops._fp8int4 import fp8int4_gemm
from paddle_tune.ops._gather import gather_rows
from paddle_tune.ops._matmul import addmm, matmul, mixed_mm
from paddle_tune.ops._quantize import pack_int4, quantize_fp8, quantize_int4, unpack_int4
from paddle_tune.ops._saving import keep_writing_ops

keep_writing_ops()

__all__ = [
    "addmm",
    "fp8_gemm",
    "fp8_grouped_gemm_contiguous",
    "fp8_grouped_gemm_masked",
    "fp8int4_gemm",
    "gather_rows",
    "matmul",
    "mixed_mm",
    "pack_int4",
    "quantize_fp8",
    "quantize_int4",
    "unpack_int4",
]
