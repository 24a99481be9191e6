"""Gathering rows."""

import math

from paddle_tune import _core
from paddle_tune.ops import _arguments as checked
from paddle_tune.ops._paddle import Tensor, call, dtype_of, traced_whole
from paddle_tune.ops._tune_mode import may_tune, tune_if_new


@traced_whole
def gather_rows(x: Tensor, index: Tensor, *, config: str | None = None) -> Tensor:
    """x[index], for x [rows,...] of any dtype and int32 or int64 indices of any shape.

    A negative index counts from the end. One that is still out of range gives a row of zeros.
    """
    checked.tensor("x", x)
    checked.tensor("index", index)
    config = checked.config_text(config)
    if may_tune(index, config) and x.ndim > 0 and dtype_of(index) in ("int32", "int64"):
        row_bytes = math.prod(x.shape[1:]) * x.element_size()
        op = _core.gather_rows_op(dtype_of(index))
        tune_if_new(op, math.prod(index.shape), row_bytes, 1, index)
    return call("paddle_tune_gather_rows", x, index, config)[0]
