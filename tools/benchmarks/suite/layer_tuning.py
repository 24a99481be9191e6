"""Chooses a `moe` cell's configs by the layer's time, as `paddle-tune tune` does for a model.

They go into a copy of the op-config file, so that a GEMM's own rows keep what won alone.
So does `mlp`, which is compared with its two GEMMs in the same configs.
"""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from paddle_tune.store import log
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning.blocks.plan import LARGEST_BLOCK_TOKENS, Block, Step
from paddle_tune.tuning.op import Shape
from paddle_tune.tuning.session import Session, local_workers

from .cases import MOE_OPS, Case

Keys = Mapping[Case, Sequence[TuningKey]]


def blocks_of(keys: Keys) -> Iterator[Block]:
    sizes: dict[tuple[Step, int], set[int]] = defaultdict(set)
    for case, own in keys.items():
        # The kernels for few tokens look up no key.
        if case.op in MOE_OPS and own and case.m <= LARGEST_BLOCK_TOKENS:
            step = tuple(Shape(own[0].op, n, k) for n, k in case.shapes)
            sizes[step, case.top_k].add(case.m)
    for (step, top_k), tokens in sizes.items():
        yield Block((step,), tuple(sorted(tokens)), top_k)


def tune_layers(keys: Keys, tuned_alone: Path, copy: Path, device: int) -> None:
    shutil.copyfile(tuned_alone, copy)
    if not (blocks := list(blocks_of(keys))):
        return
    if Path(log.path_for(tuned_alone)).exists():
        shutil.copyfile(log.path_for(tuned_alone), log.path_for(copy))
    every = [key for own in keys.values() for key in own]
    with local_workers([device]) as workers:
        for block in blocks:
            if crashes := Session(workers).tune(every, copy, block=block).crashes:
                raise RuntimeError(crashes[0])
