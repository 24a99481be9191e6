"""Paddle, as the shared argument layer sees it."""

from paddle_tune.frontend.arguments import Checks
from paddle_tune.frontend.calls import caller
from paddle_tune.frontend.framework import Framework
from paddle_tune.ops._paddle import paddle, run
from paddle_tune.ops._tune_mode import can_wait

_PADDLE = Framework(
    name="Paddle",
    tensor_types=(paddle.Tensor, paddle.pir.Value),
    dtype_names={getattr(paddle, name): name for name in ("float16", "bfloat16", "float32")},
    run=run,
    can_wait=can_wait,
)
checked = Checks(_PADDLE)
call = caller(_PADDLE)
