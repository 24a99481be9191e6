"""Paddle, as the shared argument layer sees it."""

from paddle_tune.frontend.arguments import Checks
from paddle_tune.frontend.calls import caller
from paddle_tune.frontend.framework import DTYPES, Framework
from paddle_tune.ops._paddle import paddle, run
from paddle_tune.ops._tune_mode import can_wait

PADDLE = Framework(
    name="Paddle",
    tensor_types=(paddle.Tensor, paddle.pir.Value),
    dtype_names={getattr(paddle, name): name for name in DTYPES},
    run=run,
    can_wait=can_wait,
)
checked = Checks(PADDLE)
call = caller(PADDLE)
