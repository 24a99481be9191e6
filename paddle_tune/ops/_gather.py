"""Gathering rows."""

from paddle_tune.ops._framework import call
from paddle_tune.ops._paddle import Tensor, traced_whole


@traced_whole
def gather_rows(x: Tensor, index: Tensor, *, config: str | None = None) -> Tensor:
    """x[index], for x [rows,...] of any dtype and int32 or int64 indices of any shape.

    A negative index counts from the end. One that is still out of range gives a row of zeros.
    """
    return call("gather_rows", x, index, config)[0]
