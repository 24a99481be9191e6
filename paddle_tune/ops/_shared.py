"""The shared ops, on Paddle tensors."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from paddle_tune.frontend.ops import Ops
from paddle_tune.ops._fp8_block import block_gemm
from paddle_tune.ops._framework import PADDLE
from paddle_tune.ops._paddle import Tensor, paddle, traced_whole

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _PaddleOps(Ops[Tensor]):
    """Paddle hands an op a copy of each view, made anew at every call. These spare it that."""

    _block_gemm = staticmethod(block_gemm)

    def _as_stored(self, b: Tensor) -> tuple[Tensor, bool]:
        if b.ndim != 2:
            return b, False
        if isinstance(b, paddle.Tensor):
            k, n = b.shape
            if b.strides == [1, k] and k * n > 1:
                return paddle._C_ops.transpose(b, [1, 0]), True
            return b, False
        maker = b.get_defining_op()  # A static program has no views, but shows how b was made.
        if maker and maker.name() == "pd_op.transpose" and maker.attrs()["perm"][0] in (1, -1):
            return maker.operand_source(0), True
        return b, False


shared = _PaddleOps(PADDLE)


def exported(method: _Function, *, whole: bool = True) -> _Function:
    """A function of `paddle_tune.ops`, since `to_static` misreads a module's bound methods."""

    @wraps(method)
    def function(*arguments: Any, **keywords: Any) -> Any:
        return method(*arguments, **keywords)

    function.__module__, function.__qualname__ = "paddle_tune.ops", method.__name__
    return cast(_Function, traced_whole(function) if whole else function)
