"""Tuning what a server lacks when it starts."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import filelock

from paddle_tune import _core, runtime
from paddle_tune.errors import InputError
from paddle_tune.models import load_model
from paddle_tune.store import config_file, files
from paddle_tune.store.cell import bucket
from paddle_tune.store.files import StrPath
from paddle_tune.tuning import plan
from paddle_tune.tuning.job import Machine, Settings
from paddle_tune.tuning.session import (
    Session,
    Summary,
    deadline_in,
    local_workers,
    print_notice,
    resolve_device,
    untuned,
)


def ensure_tuned(
    model: StrPath,
    tp: int = 1,
    *,
    ep: int = 1,
    op: str = "fp8int4",
    output: StrPath = config_file.DEFAULT_PATH,
    budget: float | None = 60.0,
    device: str | int = "auto",
    m: Sequence[int] | None = None,
    groupsize: int = -1,
    zero_points: bool = False,
    fast_accum: bool = False,
    progress: bool = False,
) -> Summary:
    """Tunes the cells of a model that `output` lacks, then loads the file.

    Every rank may call this at once: one tunes while the others wait. No cell starts, and no
    rank waits, after `budget` seconds. `op` is "fp8int4" or "grouped". `device` is "auto",
    "gpu", "cpu" or this rank's CUDA ordinal. `m` replaces the ladder.
    """
    if budget is not None and not budget >= 0:
        raise InputError(f"budget is {budget}; give seconds from 0 up, or None for no limit")
    if m is not None and min(m, default=0) < 1:
        raise InputError(f"m is {list(m)}; give row counts from 1 up, or None for the ladder")
    deadline = deadline_in(budget)
    layers = plan.served_layers(load_model(model).layers(tp, ep), op)
    shapes = plan.model_shapes(layers, op, groupsize, zero_points, fast_accum)
    for layer in layers:
        if not layer.supported:
            print_notice(f"skipping a layer: {layer.problem}")
    ordinal = resolve_device(device)[0] if isinstance(device, str) else device
    machine = Machine.here(ordinal)
    rungs = None if m is None else sorted(set(map(bucket, m)))
    cells = plan.cells_of(shapes, rungs, on_cpu=ordinal == _core.CPU)

    summary = Summary(already_tuned=len(cells))
    if untuned(cells, output, machine):
        with _turn(output, machine, deadline), local_workers([ordinal]) as workers:
            summary = Session(workers, Settings(), deadline, progress).tune(cells, output)
    config_file.settle(output)
    if os.path.exists(output):
        runtime.load(output)
    return summary


@contextmanager
def _turn(output: StrPath, machine: Machine, deadline: float) -> Iterator[None]:
    """Waits for the ranks with the same device model, but not past the deadline."""
    files.check_writable(output)
    lock = filelock.FileLock(f"{os.path.realpath(output)}.{machine.name.replace('/', '_')}.lock")
    with suppress(filelock.Timeout):  # The session then starts no cell, and only counts them.
        lock.acquire(-1 if deadline == math.inf else max(deadline - time.monotonic(), 0))
    try:
        yield
    finally:
        lock.release()
