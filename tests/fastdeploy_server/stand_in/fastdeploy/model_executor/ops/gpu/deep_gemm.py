def gemm_fp8_fp8_bf16_nt(lhs, rhs, out):
    raise NotImplementedError
