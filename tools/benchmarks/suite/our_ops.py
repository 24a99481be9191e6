"""The ops that the benchmark calls: the public ones, if the build has them for torch.

compare_builds.py also times the first release, which has not. Its core takes their place.
"""

from pathlib import Path
from typing import Any

import torch

import paddle_tune
from paddle_tune import _core

from . import timing

Tensor = torch.Tensor


def _output(x: Tensor, rows: int, columns: int) -> Tensor:
    return x.new_empty(rows, columns, dtype=torch.bfloat16)


class FirstRelease:
    """Only as far as the benchmark uses them: on matrices, with bfloat16 results."""

    def _run(self, op: str, *operands: object, **options: Any) -> None:
        getattr(_core, op)(*operands, stream=timing.stream(), **options)

    def fp8int4_gemm(self, x: Tensor, weight: Tensor, scale: Tensor, **options: Any) -> Tensor:
        out = _output(x, len(x), 2 * len(weight))
        self._run("fp8int4_gemm", x, weight, scale, out, workspace=timing.workspace(), **options)
        return out

    def matmul(self, a: Tensor, b: Tensor, **options: Any) -> Tensor:
        out = _output(a, len(a), b.shape[1])
        self._run("matmul", a, b, out, workspace=timing.workspace()[: 32 << 20], **options)
        return out

    def mixed_mm(self, a: Tensor, b: Tensor, scale: Tensor, **options: Any) -> Tensor:
        out = _output(a, len(a), b.shape[1])
        self._run("mixed_mm", a, b, out, scale=scale, **options)
        return out

    def gather_rows(self, x: Tensor, index: Tensor, **options: Any) -> Tensor:
        out = _output(x, len(index), x.shape[1])
        self._run("gather_rows", x, index, out, **options)
        return out

    def fp8_gemm(self, lhs: Any, rhs: Any, *rest: object, **options: Any) -> None:
        self._run("fp8_gemm", *lhs, *rhs, *rest, **options)

    def fp8_grouped_gemm_contiguous(self, lhs: Any, rhs: Any, *rest: Any, **options: Any) -> None:
        self._run("fp8_grouped_gemm_contiguous", *lhs, *rhs, *rest, **options)

    def fp8_grouped_gemm_masked(self, lhs: Any, rhs: Any, *rest: Any, **options: Any) -> None:
        self._run("fp8_grouped_gemm_masked", *lhs, *rhs, *rest, **options)


ops: Any
# Not by trying the import, which an editable install of another checkout would satisfy.
if Path(paddle_tune.__file__).with_name("torch").is_dir():
    from paddle_tune.torch import ops
else:
    ops = FirstRelease()

__all__ = ["ops"]
