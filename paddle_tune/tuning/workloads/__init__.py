"""The ops that can be tuned. A new one is a module here and a line in the table."""

from paddle_tune.errors import InputError, excerpt
from paddle_tune.store.cell import Cell
from paddle_tune.tuning.workloads.fp8_block import Contiguous, Dense, Masked
from paddle_tune.tuning.workloads.fp8int4 import Fp8Int4
from paddle_tune.tuning.workloads.gather_rows import GatherRows
from paddle_tune.tuning.workloads.matmul import Matmul, MixedMm
from paddle_tune.tuning.workloads.protocol import Describe, Workload

_BY_NAME: dict[str, Describe] = {
    "scaled_gemm_f8_i4_f16": Fp8Int4,
    "fp8_gemm": Dense,
    "fp8_grouped_contiguous": Contiguous,
    "fp8_grouped_masked": Masked,
    "matmul": Matmul,
    "addmm": Matmul,
    "mixed_mm": MixedMm,
    "gather_rows": GatherRows,
}


def describe(cell: Cell, dtype: str = "bfloat16") -> Workload:
    name = cell.op.partition(".")[0]
    if name not in _BY_NAME:
        raise InputError(f"cannot tune {excerpt(cell.op)}; the ops are {', '.join(_BY_NAME)}")
    return _BY_NAME[name](cell, dtype)
