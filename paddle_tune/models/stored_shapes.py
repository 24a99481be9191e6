"""Compares the shapes derived from config.json with the matrices that a model really holds."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import combinations

from paddle_tune.models.sharding import Weight

# Modules that are no GEMM of the language model's decoder.
_UNLISTED = re.compile(
    r"(^|[._])(vision|visual|vit|image|audio|talker|code2wav|token2wav|resampler|projector|mtp"
    r"|embed|embeddings?|wte|wpe|lm_head|conv\dd)([._]|$)"
)
_LAYER = re.compile(r"\.(\d{1,9})\.")
_MOST_FUSED = 5  # Q, K, V and an indexer's two.
_MOST_SIBLINGS = 10
_LEAST_SIDE = 16  # Narrower ones are gates, and convolutions' taps.

Shape = tuple[int, int]
Siblings = tuple[tuple[str, Shape], ...]
Fusion = tuple[set[str], Shape]


def disagreements(
    weights: Iterable[Weight], matrices: Mapping[str, Shape], layer_count: int = 0
) -> list[str]:
    """What either side lacks. `matrices` holds each module's two sizes, in either order.

    Families name their modules as they like, so the sizes alone are matched: a derived weight
    must be one matrix, or several of one module that share K, fused along N.
    """
    derived = {it.name: it.shape(tp=1) for it in weights if it.kind != "lm_head"}
    wanted = Counter(derived.values())
    found: set[Shape] = set()
    unlisted: dict[Shape, str] = {}
    for siblings in _modules(matrices, layer_count):
        by_order = [[it for it in _fusions(siblings, axis) if it[1] in wanted] for axis in (1, 0)]
        found.update(shape for fusions in by_order for _, shape in fusions)
        large = [name for name, shape in siblings if min(shape) >= _LEAST_SIDE]
        for name in min((_left_over(large, it, wanted) for it in by_order), key=len):
            unlisted.setdefault(matrices[name], name)
    return [
        *(f"{name} {_text(it)} is not stored" for name, it in derived.items() if it not in found),
        *(f"{name} {_text(it)} is not listed" for it, name in unlisted.items()),
    ]


def in_decoder(module: str, layer_count: int) -> bool:
    """Layers past the count, unless it is 0, predict further tokens."""
    layer = _LAYER.search(module)
    return layer is not None and not (_UNLISTED.search(module) or 0 < layer_count <= int(layer[1]))


def _modules(matrices: Mapping[str, Shape], layer_count: int) -> list[Siblings]:
    """The matrices of each distinct module."""
    members = defaultdict(list)
    for name, shape in matrices.items():
        if in_decoder(name, layer_count):
            members[name.replace(".indexer.", ".").rpartition(".")[0]].append((name, shape))
    distinct: dict[tuple[Shape, ...], Siblings] = {}
    for siblings in members.values():
        distinct.setdefault(tuple(shape for _, shape in siblings), tuple(siblings))
    # No known module is larger, and the search for fusions is exponential.
    return [
        siblings[first : first + _MOST_SIBLINGS]
        for siblings in distinct.values()
        for first in range(0, len(siblings), _MOST_SIBLINGS)
    ]


def _fusions(siblings: Siblings, k_axis: int) -> Iterable[Fusion]:
    for count in range(1, _MOST_FUSED + 1):
        for parts in combinations(siblings, count):
            if len({shape[k_axis] for _, shape in parts}) == 1:
                n = sum(shape[1 - k_axis] for _, shape in parts)
                yield {name for name, _ in parts}, (n, parts[0][1][k_axis])


def _left_over(names: list[str], fusions: list[Fusion], wanted: Counter[Shape]) -> list[str]:
    """The fewest matrices that stay unexplained when each derived weight explains one fusion."""
    if not names or not fusions:
        return names
    best = names
    for parts, shape in fusions:
        if names[0] in parts and wanted[shape]:
            rest = [name for name in names if name not in parts]
            others = [it for it in fusions if parts.isdisjoint(it[0])]
            best = min(best, _left_over(rest, others, wanted - Counter([shape])), key=len)
            if not best:
                return best
    others = [it for it in fusions if names[0] not in it[0]]
    return min(best, [names[0], *_left_over(names[1:], others, wanted)], key=len)


def _text(shape: Shape) -> str:
    return f"[{shape[0]},{shape[1]}]"
