"""One rank's share of a linear layer, or of several fused along N."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from paddle_tune.checkpoint.folder import Checkpoint, naming, opened
from paddle_tune.checkpoint.layouts import Matrix
from paddle_tune.checkpoint.packing import Axis, length
from paddle_tune.checkpoint.plain import PlainWeights, joined, padded
from paddle_tune.checkpoint.shares import LinearShare, Rows, linear_share
from paddle_tune.errors import InputError, excerpt
from paddle_tune.store.files import StrPath
from paddle_tune.weights.tiles import check_rank, check_split


class LinearPlan(NamedTuple):
    share: LinearShare
    parts: list[tuple[Matrix, int]]  # For each of share.rows: its matrix, and its number of shares.


def plain_linear(
    checkpoint: Checkpoint | StrPath,
    name: str | Sequence[str],
    *,
    tp: int = 1,
    rank: int = 0,
    split: Axis = "n",
    replicas: Sequence[int] | None = None,
) -> PlainWeights:
    """Reads a layer such as "model.layers.0.mlp.down_proj", or a list of them to fuse along N.

    Each is split on its own, along "n" or "k". Under "k" only rank 0 gets the bias. `replicas`
    says for each name how many neighbouring ranks hold the same share of N, as they do of
    K and V when tp exceeds the key-value heads.
    """
    return read_linear_share(checkpoint, name, tp, rank, split, replicas)


def read_linear_share(
    checkpoint: Checkpoint | StrPath,
    name: str | Sequence[str],
    tp: int,
    rank: int,
    split: Axis,
    replicas: Sequence[int] | None,
    as_stored: bool = False,
) -> PlainWeights:
    """`as_stored` allows elements that are `StoredWords`."""
    names = layer_names(name)
    check_split(split)
    check_rank("rank", rank, tp=tp)
    tp, rank = int(tp), int(rank)
    copies: list[int] = [1] * len(names) if replicas is None else _in_order(replicas)
    most = tp if split == "n" else 1
    divide = all(isinstance(it, Integral) and it > 0 and most % it == 0 for it in copies)
    if len(copies) != len(names) or not divide:
        allowed = f"a divisor of tp={tp}" if split == "n" else '1 with split="k"'
        raise InputError(f"replicas is {excerpt(replicas)}; give each name {allowed}")
    with naming(*names):
        source = opened(checkpoint)
    ways = [most // int(it) for it in copies]
    return _read(plan_linear(source, names, ways, tp // most), tp, rank, split, as_stored)


def plan_linear(
    source: Checkpoint, names: Sequence[str], n_ways: Sequence[int], k_ways: int
) -> LinearPlan:
    """Makes every check that needs no weights. `n_ways` is each layer's number of shares of N."""
    matrices, parts = [], []
    for layer, ways in zip(names, n_ways, strict=True):
        with naming(layer):
            matrices.append(matrix := source.matrix(layer))
            if source.is_stack(layer):
                raise InputError("it is a stack of experts; read it with read_experts")
            parts += [(matrix, rows) for rows in _rows(source, matrix, ways)]
    with naming(*names):
        check_same_input(matrices)
        schemes = {it.scheme for it in matrices}
        share = linear_share(schemes, [rows for _, rows in parts], matrices[0].k, k_ways)
    return LinearPlan(share, [(matrix, rows.ways) for matrix, rows in parts])


def check_same_input(matrices: Sequence[Matrix]) -> None:
    first, *others = matrices
    for other in others:
        if other.k != first.k:
            difference = f"K is {first.k} in one and {other.k} in another"
        elif other.scheme.hadamard_block_size != first.scheme.hadamard_block_size:
            difference = "their rotations differ"
        elif _differ(_smoothing(first), _smoothing(other)):
            difference = "their pre_quant_scale differs"
        elif _differ(input_order(first), input_order(other)):
            difference = "their activation orders (g_idx) differ"
        else:
            continue
        raise InputError(f"they cannot be fused, as {difference}; load each on its own")


def input_order(matrix: Matrix) -> Any:
    return matrix.order() if matrix.scheme.reordered else None


def layer_names(name: str | Sequence[str]) -> list[str]:
    names = [name] if isinstance(name, str) else _in_order(name)
    if not names or not all(isinstance(it, str) for it in names):
        raise InputError(f"name is {excerpt(name)}; give a layer's name, or a list of them")
    return names


def _smoothing(matrix: Matrix) -> Any:
    factors = matrix.vector(".pre_quant_scale")
    return None if factors is None or (factors == 1).all() else factors


def _differ(one: Any, other: Any) -> bool:
    """Mostly both are None, which NumPy is slow to compare."""
    return one is not other and not np.array_equal(one, other)


def _in_order(given: Sequence[Any]) -> list[Any]:
    """Empty for what has no order, such as a set, whose layers would be fused in any."""
    return list(given) if isinstance(given, Sequence | np.ndarray) else []


def _rows(source: Checkpoint, matrix: Matrix, ways: int) -> list[Rows]:
    if ways == 1:
        return [Rows(0, matrix.n, 1)]
    rows, start = [], 0
    for size, heads, may_repeat in source.structure.projections(matrix.name, matrix.n, source.k_of):
        is_shared = may_repeat and ways % heads == 0
        if heads % ways and not is_shared:
            raise InputError(f"{ways} ranks cannot divide its {heads} heads; give a tp that does")
        rows.append(Rows(start, size, heads if is_shared else ways))
        start += size
    return rows


def _read(plan: LinearPlan, tp: int, rank: int, split: Axis, as_stored: bool) -> PlainWeights:
    share, first = plan.share, plan.parts[0][0]
    k_index = rank if split == "k" else 0
    own, columns = share.columns.own(k_index), share.columns.held(k_index, first.k)
    live = slice(own.start - columns.start, own.stop - columns.start)
    pieces, outputs, n = [], [], 0
    for (matrix, ways), cut in zip(plan.parts, share.rows, strict=True):
        index = rank // (tp // ways)
        rows = cut.held(index, matrix.n)
        with naming(matrix.name):
            piece = matrix.read(rows, columns, share.variant, as_stored)
        pieces.append(padded(piece, cut.width, share.columns.width, live))
        outputs.append(n + cut.own(index).start - rows.start + np.arange(cut.share, dtype=np.int32))
        n += cut.width
    weights = padded(joined(pieces), share.n, share.columns.width)
    inputs, kept = input_order(first), np.concatenate(outputs)
    if weights.k != length(own):  # A padded column may take any of x's, as its weights are zero.
        inputs = (np.arange(weights.k, dtype=np.int32) - live.start).clip(0, length(own) - 1)
    return replace(
        weights,
        bias=None if k_index else weights.bias,  # The ranks' products are summed.
        pre_quant_scale=first.vector(".pre_quant_scale", own),
        input_columns=inputs,
        output_columns=None if len(kept) == weights.n else kept,
    )
