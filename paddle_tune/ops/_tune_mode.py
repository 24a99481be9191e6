"""When a call may stop to tune, or to read a tensor's value."""

from paddle_tune.ops._paddle import Tensor, is_capturing, paddle


def can_wait(tensor: Tensor) -> bool:
    return bool(paddle.in_dynamic_mode()) and not is_capturing(tensor)
