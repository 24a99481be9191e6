"""What each family of ops is written on."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from paddle_tune.frontend.arguments import Checks
from paddle_tune.frontend.framework import Framework
from paddle_tune.weights import QuantizedWeight
from paddle_tune.weights.tiles import refuse_flat_slice

Tensor = TypeVar("Tensor", bound=Any)


class OpsBase(Generic[Tensor]):
    call: Callable[..., list[Tensor]]  # Each framework sets its own.

    def __init__(self, framework: Framework, weight_type: type[QuantizedWeight]) -> None:
        self.framework, self.weight_type = framework, weight_type
        self.storage = weight_type._storage
        self.checked = Checks(framework)
        self.dtypes = {name: dtype for dtype, name in framework.dtype_names.items()}

    def result_dtype(self, x: Tensor, otherwise: str = "bfloat16") -> str:
        """That of a float x. The core refuses any other but e4m3."""
        dtype = self.checked.tensor("x", x).dtype
        for name in "bfloat16", "float16", "float32":  # Paddle takes a microsecond to compare.
            if dtype == self.dtypes[name]:
                return name
        return otherwise

    def _codes(self, name: str, codes: Tensor) -> Tensor:
        if self.checked.tensor(name, codes).ndim < 4:
            refuse_flat_slice(name, codes, self.storage)
        return codes
