"""The GEMMs on unpacked weights: matmul, addmm and mixed_mm."""

from paddle_tune.ops._framework import call, checked
from paddle_tune.ops._paddle import Tensor, paddle, traced_whole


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
    stored, transposed = _as_stored(checked.tensor("b", b))
    return call("mixed_mm", a, stored, scale, transposed, config)[0]


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None, tf32: bool, config: str | None) -> Tensor:
    stored, transposed = _as_stored(checked.tensor("b", b))
    return call("matmul", a, stored, bias, transposed, tf32, config)[0]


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
