"""The calls that a rank makes in one block of a model, and the batch sizes at which to time it."""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from paddle_tune import _core
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning.op import Shape
from paddle_tune.tuning.workloads.gemm import GemmOp

LARGEST_DECODE_M = 128
LARGEST_BLOCK_TOKENS = 512  # Beyond it, the configs that won alone are as good in a block.
_END = LARGEST_BLOCK_TOKENS + 1

# The batch sizes that each server captures as CUDA graphs by default.
_GRAPH_SIZES = {
    "vllm": (1, 2, 4, *range(8, 256, 8), *range(256, _END, 16)),
    "fastdeploy": (1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, _END, 32)),
}
_DECODE_SIZES = (1, 2, 3, 4, 8, 12, *range(16, LARGEST_DECODE_M + 1, 8))  # One in each M range.
_GATE_UP, _DOWN = "gate_up_proj", "down_proj"

Step = tuple[Shape, ...]  # One call: a GEMM, or the gate_up and down of `mlp` or `moe`.


class Span(NamedTuple):
    """The part of a key's bucket that one batch size decides."""

    key: TuningKey
    first_m: int
    m: int  # What its call looks up.


class Batch(NamedTuple):
    """A block at one batch size."""

    tokens: int
    steps: tuple[Step, ...]
    spans: dict[Shape, Span]
    top_k: int
    ep: int


class Block(NamedTuple):
    """Each kind of layer once, in the model's order. Others' kernels run between its steps."""

    steps: tuple[Step, ...]
    sizes: tuple[int, ...]
    top_k: int = 0
    ep: int = 1

    @classmethod
    def of(cls, shapes: Mapping[str, Shape], server: str | None, top_k: int, ep: int) -> "Block":
        """`shapes` is by the names of the model's weights, in their order."""
        steps: list[Step] = []
        for name, shape in shapes.items():
            down = shapes.get(name.removesuffix(_GATE_UP) + _DOWN)
            # FastDeploy's own method runs its block-scaled dense layers, one at a time.
            is_apart = server == "fastdeploy" and _is_dense_block_scaled(shape)
            is_fused = name.endswith(_GATE_UP) and not is_apart
            if is_fused and down and (down.n, 2 * down.k) == (shape.k, shape.n):
                steps.append((shape, down))
            elif not (name.endswith(_DOWN) and steps and steps[-1][1:] == (shape,)):
                steps.append((shape,))
        runnable = (it for it in steps if not experts_of(it[0]) or (len(it) == 2 and top_k))
        sizes = _GRAPH_SIZES.get(server or "", _DECODE_SIZES)
        return cls(tuple(dict.fromkeys(runnable)), sizes, top_k, ep)

    def batches(self, keys: Container[TuningKey]) -> Iterator[Batch]:
        """Each with only the steps whose keys are all among these."""
        for smaller, tokens in zip((0, *self.sizes), self.sizes, strict=False):
            spans = {it: self._span(it, smaller, tokens) for step in self.steps for it in step}
            if steps := tuple(it for it in self.steps if all(spans[s].key in keys for s in it)):
                own = {shape: spans[shape] for step in steps for shape in step}
                yield Batch(tokens, steps, own, self.top_k, self.ep)

    def _span(self, shape: Shape, smaller: int, tokens: int) -> Span:
        m = self._m(shape, tokens)
        below = [*_core.LADDER, *_core.m_range_ends(m), smaller and self._m(shape, smaller)]
        key = TuningKey(shape.op, _core.bucket(m), shape.n, shape.k)
        return Span(key, max((it for it in below if it < m), default=0) + 1, m)

    def _m(self, shape: Shape, tokens: int) -> int:
        experts = experts_of(shape)
        return _core.offsets_key_m(tokens * self.top_k, experts) if experts else tokens


def op_of(shape: Shape) -> GemmOp:
    return GemmOp.of(TuningKey(shape.op, 1, shape.n, shape.k))


def _is_dense_block_scaled(shape: Shape) -> bool:
    return not experts_of(shape) and op_of(shape).packing == "fp8_block"


def experts_of(shape: Shape) -> int:
    """0 for a dense layer."""
    op = op_of(shape)
    return 0 if op.layout == "dense" else op.experts
