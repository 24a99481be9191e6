"""Keeps `paddle.jit.save` from dropping the ops that write into a tensor they were given.

It prunes every op whose results nothing reads, and does not know that such an op's operand is
one of its results. Rebinding the operand instead would miss lists, branches and loops.
"""

from collections.abc import Iterator
from typing import Any

from paddle_tune.ops._paddle import PREFIX, WRITTEN, paddle

_WRITTEN_OPERANDS = {f"custom_op.{PREFIX}{op}": written for op, written in WRITTEN.items()}
_results_of = paddle.static.pir_io.get_real_op_outputs


def _written_by(op: Any) -> Iterator[Any]:
    yield from map(op.operand_source, _WRITTEN_OPERANDS.get(op.name().removesuffix("_"), ()))
    for block in op.blocks():
        for inner in block.ops:
            yield from _written_by(inner)


def keep_writing_ops() -> None:
    paddle.static.pir_io.get_real_op_outputs = lambda op: [*_results_of(op), *_written_by(op)]
