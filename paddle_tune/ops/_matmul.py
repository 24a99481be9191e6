"""The GEMMs on unpacked weights: matmul, addmm and mixed_mm."""

import math
from typing import Literal

from paddle_tune import _core
from paddle_tune.ops import _arguments as checked
from paddle_tune.ops._paddle import Tensor, call, dtype_of, paddle, traced_whole
from paddle_tune.ops._tune_mode import may_tune, tune_if_new

_HALVES = ("float16", "bfloat16")
_FLOATS = (*_HALVES, "float32")


@traced_whole
def matmul(a: Tensor, b: Tensor, *, tf32: bool = False, config: str | None = None) -> Tensor:
    """a [...,K] times b [K,N], both float16, bfloat16 or float32.

    b may be the transpose of a contiguous [N,K], which is read in place. `tf32` lets a GPU round
    float32 operands to TF32. `config` forces one config by its text.
    """
    return _matmul(a, b, None, tf32, config)


@traced_whole
def addmm(
    bias: Tensor, a: Tensor, b: Tensor, *, tf32: bool = False, config: str | None = None
) -> Tensor:
    """`matmul` plus a bias of the same dtype, which is [N] or has the shape of the result."""
    return _matmul(a, b, checked.tensor("bias", bias), tf32, config)


@traced_whole
def mixed_mm(
    a: Tensor, b: Tensor, scale: Tensor | None = None, *, config: str | None = None
) -> Tensor:
    """(a @ b) * scale, in the dtype of a: float16 or bfloat16 [...,K].

    b is int8 or uint8 [K,N], and may be the transpose of a contiguous [N,K]. scale is [N] or [1,N].
    """
    checked.tensor("a", a)
    stored, transposed = _as_stored(checked.tensor("b", b))
    checked.optional_tensor("scale", scale)
    config = checked.config_text(config)
    if may_tune(a, config) and _is_mixed_mm(a, b, scale):
        _tune(_core.mixed_mm_op(dtype_of(a), transposed), a, b)
    return call("paddle_tune_mixed_mm", a, stored, scale, transposed, config)[0]


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None, tf32: bool, config: str | None) -> Tensor:
    checked.tensor("a", a)
    stored, transposed = _as_stored(checked.tensor("b", b))
    tf32 = checked.flag("tf32", tf32)
    config = checked.config_text(config)
    if may_tune(a, config) and _is_matmul(a, b, bias):
        _tune(_core.matmul_op(dtype_of(a), transposed, _kind_of(bias), tf32), a, b)
    return call("paddle_tune_matmul", a, stored, bias, transposed, tf32, config)[0]


def _as_stored(b: Tensor) -> tuple[Tensor, bool]:
    """The [N,K] that b is the transpose of and True, or else b and False.

    Paddle would hand the op a copy of a transposed view, made anew at every call.
    """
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


def _kind_of(bias: Tensor | None) -> Literal["none", "row", "full"]:
    if bias is None:
        return "none"
    return "row" if bias.ndim == 1 else "full"


def _tune(op: str, a: Tensor, b: Tensor) -> None:
    k, n = b.shape
    tune_if_new(op, math.prod(a.shape[:-1]), n, k, a)


# Tune mode spends no time on a call that will fail. The op says what is wrong with it.


def _is_product(a: Tensor, b: Tensor) -> bool:
    return bool(b.ndim == 2 and a.shape[-1:] == b.shape[:1])


def _is_matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    if not (_is_product(a, b) and dtype_of(a) in _FLOATS and a.dtype == b.dtype):
        return False
    n = b.shape[1]
    return bias is None or (bias.dtype == a.dtype and list(bias.shape) in ([n], [*a.shape[:-1], n]))


def _is_mixed_mm(a: Tensor, b: Tensor, scale: Tensor | None) -> bool:
    if not (_is_product(a, b) and dtype_of(a) in _HALVES and dtype_of(b) in ("int8", "uint8")):
        return False
    n = b.shape[1]
    return scale is None or (dtype_of(scale) in _FLOATS and list(scale.shape) in ([n], [1, n]))
