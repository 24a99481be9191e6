"""What each op's part of the benchmark provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import import_module

from paddle_tune.store.cell import Cell

from .cases import Case
from .timing import Between, Contender, Settings

Peers = dict[str, Callable[[], Settings]]  # Each is prepared only if it is wanted.

_MODULES = {
    "fp8int4": "fp8int4",
    "fp8_block": "fp8_block",
    "mixed_mm": "sixteen_bit",
    "matmul": "sixteen_bit",
    "gather_rows": "gather",
    "fp8int4_grouped": "fp8int4_grouped",
    "fp8fp4": "fp8int4",
    "fp8fp4_grouped": "fp8int4_grouped",
    "moe": "moe",
    "blocks": "blocks.model",
    "mlp": "blocks.mlp",
}


class BaseTrial(ABC):
    """The operands of one case, and the calls on them."""

    between: Between = None

    @staticmethod
    @abstractmethod
    def cells(case: Case) -> list[Cell]:
        """What our call looks up. Ask before any op-config file is loaded."""

    @staticmethod
    def cells_of_peers(case: Case) -> dict[str, list[Cell]]:
        """Likewise, for the peers that are other ops of ours."""
        return {}

    @abstractmethod
    def ours(self, config: str | None) -> Contender: ...

    @abstractmethod
    def peers(self) -> Peers: ...

    def computed_us(self) -> dict[str, float]:
        return {}


def trial_class(case: Case) -> type[BaseTrial]:
    return import_module(f".{_MODULES[case.op]}", __package__).Trial
