"""One rank's share of a linear layer, or of several fused along N."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from paddle_tune.checkpoint.folder import Checkpoint, naming, opened
from paddle_tune.checkpoint.layouts import Matrix
from paddle_tune.checkpoint.packing import Axis, check_rank, check_split, length, share
from paddle_tune.checkpoint.weights import Weights, fuse
from paddle_tune.errors import InputError, excerpt
from paddle_tune.store.files import StrPath

# Projections that some checkpoints store fused. The first kind has two halves, gate first.
GATE_AND_UP = ("gate_up_proj", "up_gate_proj")
_QUERY_KEY_VALUE = ("qkv_proj", "qkv", "c_attn", "W_pack", "Wqkv", "query_key_value", "in_proj_qkv")


def read_linear(
    checkpoint: Checkpoint | StrPath,
    name: str | Sequence[str],
    *,
    tp: int = 1,
    rank: int = 0,
    split: Axis = "n",
    replicas: Sequence[int] | None = None,
) -> Weights:
    """Reads a layer such as "model.layers.0.mlp.down_proj", or a list of them to fuse along N.

    Each is split on its own, along "n" or "k". Under "k" only rank 0 gets the bias. `replicas`
    says for each name how many neighbouring ranks hold the same share of N, as they do of
    K and V when tp exceeds the key-value heads.
    """
    names = [name] if isinstance(name, str) else _in_order(name)
    if not names or not all(isinstance(it, str) for it in names):
        raise InputError(f"name is {excerpt(name)}; give a layer's name, or a list of them")
    check_split(split)
    check_rank("rank", rank, tp=tp)
    copies: list[int] = [1] * len(names) if replicas is None else _in_order(replicas)
    most = tp if split == "n" else 1
    divide = all(isinstance(it, Integral) and it > 0 and most % it == 0 for it in copies)
    if len(copies) != len(names) or not divide:
        allowed = f"a divisor of tp={tp}" if split == "n" else '1 with split="k"'
        raise InputError(f"replicas is {excerpt(replicas)}; give each name {allowed}")
    with naming(*names):
        source = opened(checkpoint)
    parts = []
    for layer, count in zip(names, map(int, copies), strict=True):
        with naming(layer):
            matrix = source.matrix(layer)
            if source.is_stack(layer):
                raise InputError("it is a stack of experts; read it with read_experts")
            if split == "n":
                parts += column_parallel(matrix, tp // count, rank // count)
            else:
                parts.append(row_parallel(matrix, tp, rank))
    with naming(*names):
        return fuse(parts)


def _in_order(given: Sequence[Any]) -> list[Any]:
    """Empty for what has no order, such as a set, whose layers would be fused in any."""
    return list(given) if isinstance(given, Sequence | np.ndarray) else []


def column_parallel(matrix: Matrix, tp: int, rank: int, k_share: int = 0) -> list[Weights]:
    """A share of N, in one piece for each projection that the matrix holds.

    The scale groups are those that a matrix with this `k_share` would get.
    """
    projection = matrix.name.rpartition(".")[2]
    if tp > 1 and projection in _QUERY_KEY_VALUE:
        raise InputError(
            "it holds Q, K and V together, so an equal cut of N would mix them; read it with "
            "tp=1 and take each rank's heads"
        )
    is_fused = projection in GATE_AND_UP and tp > 1 and not matrix.is_half
    size = matrix.n // 2 if is_fused else matrix.n
    rows, columns = share("N", size, tp, rank), share("K", matrix.k, 1, 0)
    return [
        _read(matrix, slice(start + rows.start, start + rows.stop), columns, k_share)
        for start in range(0, matrix.n, size)
    ]


def row_parallel(matrix: Matrix, tp: int, rank: int) -> Weights:
    """A share of K. The ranks' products are summed, so one of them adds the bias."""
    columns = share("K", matrix.k, tp, rank)
    weights = _read(matrix, share("N", matrix.n, 1, 0), columns, length(columns) if tp > 1 else 0)
    return weights if rank == 0 else replace(weights, bias=None)


def _read(matrix: Matrix, rows: slice, columns: slice, k_share: int) -> Weights:
    variant = matrix.scheme.variant(k_share)
    if variant.problem:
        raise InputError(variant.problem)
    if (rotation := matrix.scheme.hadamard_block_size) and length(columns) % rotation:
        raise InputError(
            f"K={length(columns)} on a rank is not a multiple of its hadamard_block_size, "
            f"{rotation}; use a tp that makes it one"
        )
    return matrix.read(rows, columns, variant)
