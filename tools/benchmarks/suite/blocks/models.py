"""The models whose blocks are timed, and the sizes of the dense MLP."""

from collections.abc import Iterator
from typing import NamedTuple

from ..cases import Case, regime_of

VARIANT, GROUPSIZE = "g128", 128
TOKENS = (1, 16, 2000)
MLP_HIDDEN, MLP_INTERMEDIATES = 4096, (3584, 14336)
MLP_ROWS = (1, 4, 16, 64, 128, 256, 512, 1024, 2048, 4096)


class Model(NamedTuple):
    title: str
    layers: int
    timed_blocks: int  # At least two. One token reads three L2 caches of their 4-bit weights.
    hidden: int
    queries: int  # Heads times their size.
    keys: int
    intermediate: int
    experts: int = 1
    top_k: int = 0  # 0 for a dense MLP.

    @property
    def shapes(self) -> dict[str, tuple[int, int, int]]:
        """Experts, N and K of each layer."""
        return {
            "qkv": (1, self.queries + 2 * self.keys, self.hidden),
            "o": (1, self.hidden, self.queries),
            "gate_up": (self.experts, 2 * self.intermediate, self.hidden),
            "down": (self.experts, self.hidden, self.intermediate),
        }


MODELS = {
    "llama_8b": Model("Llama-3.1-8B", 32, 4, 4096, 4096, 1024, 14336),
    "qwen3_30b": Model("Qwen3-30B-A3B", 48, 8, 2048, 4096, 512, 768, 128, 8),
}
PARTS = [*MODELS, "mlp"]


def cases_of(part: str) -> Iterator[Case]:
    """As in the rows of `moe`, N and K are the intermediate and hidden sizes."""
    if part == "mlp":
        for n in MLP_INTERMEDIATES:
            yield from (Case("mlp", VARIANT, m, n, MLP_HIDDEN, 1, regime_of(m)) for m in MLP_ROWS)
        return
    model = MODELS[part]
    sizes = model.intermediate, model.hidden, model.experts
    yield from (Case("blocks", VARIANT, m, *sizes, regime_of(m), part, model.top_k) for m in TOKENS)
