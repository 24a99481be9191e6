"""Tuning what a server lacks when it starts."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import filelock

from paddle_tune import _core, runtime
from paddle_tune._core import bucket
from paddle_tune.errors import InputError
from paddle_tune.models import load_model
from paddle_tune.models.variants import checkpoint_of, rank_layers
from paddle_tune.runtime.state import CONFIGS_VARIABLE
from paddle_tune.store import config_file, files
from paddle_tune.store.config_file import Output
from paddle_tune.store.files import StrPath
from paddle_tune.tuning import plan, serving, tables
from paddle_tune.tuning.blocks.stage import BlockSchedule
from paddle_tune.tuning.job import Machine, Settings
from paddle_tune.tuning.selection import Weights, commands_for, plan_model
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
    server: str | None = None,
    input_format: str | None = None,
    quantization: str | None = None,
    weight_format: str | None = None,
    op: str | None = None,
    output: StrPath | None = None,
    budget: float | None = 60.0,
    device: str | int = "auto",
    m: Sequence[int] | None = None,
    groupsize: int | None = None,
    zero_points: bool = False,
    fast_accum: bool = False,
    mxfp4: bool = False,
    rounded: bool = False,
    experts: int | None = None,
    unfused: bool = False,
    layouts: Sequence[str] | None = None,
    progress: bool = False,
) -> Summary:
    """Tunes the keys of a model that `output` lacks, then loads it unless a block crashed.

    Every rank may call this at once: one tunes while the others wait. No key starts, and no
    rank waits, after `budget` seconds. `device` is "auto", "gpu", "cpu" or this rank's CUDA
    ordinal. `m` replaces the ladder. By default `output` is the file in
    FLAGS_fastdeploy_op_configs, or else ./fastdeploy_op_configs.json.

    It tunes what `paddle-tune tune` does, blocks included, and `server` is that command's --for.
    It follows `paddle-tune fp8int4` or `grouped` instead if `op` names one, or if the checkpoint is
    not quantised or a variant is given, and no argument from `server` to `weight_format` is.
    """
    if budget is not None and not budget >= 0:
        raise InputError(f"budget is {budget}; give seconds from 0 up, or None for no limit")
    if m is not None and min(m, default=0) < 1:
        raise InputError(f"m is {list(m)}; give row counts from 1 up, or None for the ladder")
    deadline = deadline_in(budget)
    loaded, checkpoint, block = load_model(model), None, None
    is_served = any((server, input_format, quantization, weight_format))
    of_fp8int4 = {"op": op, "fast_accum": fast_accum, "mxfp4": mxfp4, "rounded": rounded}
    serving.check_unmixed(is_served, of_fp8int4)
    if not (is_served or any(of_fp8int4.values()) or groupsize is not None or zero_points):
        checkpoint = checkpoint_of(loaded)
        is_served = serving.is_quantised(loaded, checkpoint)
    if is_served:
        override = serving.Weights.named(weight_format, groupsize, zero_points)
        formats = server, input_format, quantization, override
        served = serving.plan_serving(
            loaded, serving.Serving(tp, ep, *formats, experts, unfused, layouts), checkpoint
        )
        shapes, notes, block = served.shapes, served.notes, served.block
    else:
        flags = groupsize, zero_points, fast_accum, mxfp4, rounded
        weights = Weights() if op == "grouped" else Weights(*flags)
        options: dict[str, Any] = {"experts": experts, "unfused": unfused, "notify": print_notice}
        layers = rank_layers(loaded, tp, ep, override=weights.override(), **options)
        commands = (commands_for(layers) or ["fp8int4"]) if op is None else [op]
        shapes, notes = plan_model(layers, commands, weights, layouts)
    for note in notes:
        print_notice(note)
    ordinal = resolve_device(device)[0] if isinstance(device, str) else device
    machine = Machine.here(ordinal)
    buckets = None if m is None else sorted(set(map(bucket, m)))
    keys = plan.keys_of(shapes, buckets, on_cpu=ordinal == _core.CPU)

    named = os.environ.get(CONFIGS_VARIABLE, "") if output is None else ""
    named = "" if named == "tune" else named
    path = (named or config_file.DEFAULT_PATH) if output is None else os.path.expanduser(output)
    file = Output(path, deadline)
    wanted, left = keys, untuned(keys, file, machine)
    if left and named and os.path.exists(named):
        try:
            config_file.check_output(named)
        except InputError:
            print_notice(
                f"{named} is read-only, so what it lacks goes in {config_file.DEFAULT_PATH}"
            )
            file = Output(config_file.DEFAULT_PATH, deadline)
            wanted, left = left, untuned(left, file, machine)

    summary = Summary(already_tuned=len(wanted))
    blocks = BlockSchedule(block, wanted, file.name, [machine], Settings()) if block else None
    if left or (blocks and (blocks.left or blocks.failures.unsafe)):
        with _turn(file.name, machine, deadline), local_workers([ordinal]) as workers:
            file.refresh()  # Another rank may have had its turn.
            try:
                session = Session(workers, Settings(), deadline, progress)
                summary = session.tune(wanted, file, block=block)
            except TimeoutError as error:  # No reason to stop a server.
                print_notice(f"cannot save in {file.name}: {error}")
                summary.unfinished = len(untuned(left, file, machine))
                summary.already_tuned = len(wanted) - summary.unfinished
    summary.already_tuned += len(keys) - len(wanted)
    if summary.crashes:
        tables.note_crashes(summary, file.name)
    elif os.path.exists(file.path):
        runtime.load(file.path)
    return summary


@contextmanager
def _turn(output: StrPath, machine: Machine, deadline: float) -> Iterator[None]:
    """Waits for the ranks with the same device model, but not past the deadline."""
    files.check_writable(output)
    path = f"{os.path.realpath(output)}.{machine.name.replace('/', '_')}.lock"
    lock = filelock.FileLock(path, mode=0o666)  # As in files.locked.
    with suppress(filelock.Timeout):  # The session then starts no key, and only counts them.
        lock.acquire(-1 if deadline == math.inf else max(deadline - time.monotonic(), 0))
    try:
        yield
    finally:
        lock.release()
