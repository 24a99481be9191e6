"""What each family of ops is written on."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from paddle_tune.frontend.arguments import Checks
from paddle_tune.frontend.calls import caller
from paddle_tune.frontend.framework import Framework

Tensor = TypeVar("Tensor", bound=Any)


class OpsBase(Generic[Tensor]):
    def __init__(self, framework: Framework) -> None:
        self.framework = framework
        self.checked = Checks(framework)
        self.call: Callable[..., list[Tensor]] = caller(framework)

    def dtype_of(self, tensor: Tensor) -> str:
        return self.framework.dtype_names.get(tensor.dtype) or str(tensor.dtype)
