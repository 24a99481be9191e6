"""Our ops under FastDeploy's and DeepGEMM's names, and `install`, which puts them in place."""

from paddle_tune.fastdeploy.drop_in import (
    fp8_gemm_nt,
    gemm_fp8_fp8_bf16_nt,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
    m_grouped_gemm_fp8_fp8_bf16_nt_contiguous,
    m_grouped_gemm_fp8_fp8_bf16_nt_masked,
    scaled_gemm_f8_i4_f16,
    scaled_gemm_f8_i4_f16_weight_quantize,
    tune_scaled_gemm_f8_i4_f16,
)
from paddle_tune.fastdeploy.installing import install

__all__ = [
    "fp8_gemm_nt",
    "gemm_fp8_fp8_bf16_nt",
    "install",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
    "scaled_gemm_f8_i4_f16",
    "scaled_gemm_f8_i4_f16_weight_quantize",
    "tune_scaled_gemm_f8_i4_f16",
]
