"""What the tuning commands share: their flags and their run."""

import argparse
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from paddle_tune import _core
from paddle_tune.cli import DONE, FAILED
from paddle_tune.cli.arguments import (
    add_list,
    add_m_arguments,
    add_model_arguments,
    buckets_of,
    layers_of,
    positive_int,
    user_path,
    whole_number,
)
from paddle_tune.errors import InputError, excerpt
from paddle_tune.models import load_model
from paddle_tune.models.variants import by_variant, without_variants
from paddle_tune.printing import counted, notice, notice_some
from paddle_tune.runtime.misses import read_misses
from paddle_tune.store import config_file, files
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning import plan, registry, selection
from paddle_tune.tuning.blocks.plan import Block
from paddle_tune.tuning.blocks.stage import BlockSchedule
from paddle_tune.tuning.job import DEFAULT_TIMEOUT, Machine, Settings, Worker
from paddle_tune.tuning.op import Op, Shape
from paddle_tune.tuning.search import EXHAUSTIVE, FAST
from paddle_tune.tuning.selection import Weights
from paddle_tune.tuning.session import (
    Session,
    Summary,
    deadline_in,
    local_workers,
    resolve_device,
    untuned,
)
from paddle_tune.tuning.tables import conclude, note_cpu_ladder, print_plan

_ALL_GPUS = "all"
# Picks the keys, given the bucket limits that were asked for and whether the device is a CPU.
_Choose = Callable[[list[int] | None, bool], list[TuningKey]]


def add_tuning_arguments(parser: argparse.ArgumentParser, presets: bool = False) -> None:
    add_list(parser, "--n", metavar="N", help="output features of each layer")
    add_list(parser, "--k", metavar="K", help="input features of each layer, paired with --n")
    add_model_arguments(parser, presets=presets)
    parser.add_argument(
        "--from-misses",
        type=user_path,
        metavar="FILE",
        help="tune the layers that PADDLE_TUNE_MISSES recorded",
    )
    add_m_arguments(parser)
    parser.add_argument(
        "--output",
        type=user_path,
        default=config_file.DEFAULT_PATH,
        metavar="FILE",
        help="the op-config file to add to (default: %(default)s)",
    )
    parser.add_argument("--force", action="store_true", help="tune keys that the file has too")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and stop")
    parser.add_argument("--exhaustive", action="store_true", help="time every config")
    parser.add_argument(
        "--budget", type=_seconds, metavar="SECONDS", help="start no key after this long"
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="a config that takes this much too long has hung (default: %(default)g)",
    )
    parser.add_argument(
        "--device",
        choices=("auto", "gpu", "cpu"),
        default="auto",
        help="auto takes the CPU when there is no GPU (default: auto)",
    )
    add_list(parser, "--gpus", item=_gpu, metavar="ID", help="CUDA ordinals (default: all)")
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="tune on a Ray cluster; `local` starts one"
    )
    parser.add_argument(
        "--ray-workers",
        type=positive_int,
        metavar="W",
        help="workers on the cluster (default: one a free GPU, or one a node on CPUs)",
    )


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < 1e6:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{excerpt(text)} is not a time in seconds, between 0 and 1e6")


def _gpu(text: str) -> int | str:
    return text if text == _ALL_GPUS else whole_number(text)


def check_source(args: argparse.Namespace, *variant_flags: str) -> None:
    """Shapes come from exactly one place. A miss list names its variants itself."""
    sources = [args.n or args.k, args.model, args.from_misses]
    if sum(source is not None for source in sources) != 1:
        raise InputError("give exactly one of --n with --k, --model and --from-misses")
    if args.model is None and (args.tp or args.ep):
        raise InputError("--tp and --ep split a model; give --model, or sizes that are split")
    if args.model is None and getattr(args, "unfused", False):
        raise InputError("--unfused takes a model's layers apart; give --model")
    for flag in variant_flags:
        if args.from_misses is not None and getattr(args, flag.replace("-", "_")):
            raise InputError(f"--from-misses names its own variants; drop --{flag}")


def sizes_of(args: argparse.Namespace) -> list[tuple[int, int]]:
    ns, ks = args.n or [], args.k or []
    if len(ns) != len(ks):
        raise InputError(
            f"--n has {counted(len(ns), 'value')} and --k has {len(ks)}; give one K for each N"
        )
    return list(zip(ns, ks, strict=True))


def shapes_of_sizes(args: argparse.Namespace, ops: Sequence[Op]) -> list[Shape]:
    """--n and --k under these ops, whose counts come from the flags of the same names."""
    if sizes_of(args) and not args.experts and any("expert" in op.kinds for op in ops):
        raise InputError("the grouped layouts need --experts; give it, or --layout dense")
    return plan.checked(
        Shape(op.with_counts_of(args).name, n, k) for n, k in sizes_of(args) for op in ops
    )


def model_shapes(
    args: argparse.Namespace, command: str, weights: Weights | None = None, as_stored: bool = True
) -> list[Shape]:
    """The model's shapes under a command's ops. Names the layers that it leaves out."""
    notes: list[str] = []
    override = weights.override() if weights else None
    layers = layers_of(args, load_model(args.model), override, notes.append)
    if not as_stored:
        if stored := by_variant(layers):
            notes.append(f"taking every layer as fp8_block; the checkpoint has {stored}")
        layers = without_variants(layers)
    if "dense" not in (args.layout or ["dense"]) and not any(it.experts for it in layers):
        raise InputError(
            f"{args.model} has no layer to tune: it has no experts; use --layout dense"
        )
    shapes, left_out = selection.plan_model(layers, [command], weights, args.layout)
    if not shapes:
        reason = left_out[0].removeprefix(selection.SKIPPING)
        raise InputError(f"{args.model} has no layer to tune: {reason}")
    for note in notes + left_out:
        notice(note)
    return shapes


class Tuned(NamedTuple):
    summary: Summary
    keys: list[TuningKey]
    devices: list[str]  # The names of their models.


def tune_as_asked(
    args: argparse.Namespace,
    shapes: Sequence[Shape],
    command: str,
    dtype: str = "bfloat16",
    choose: _Choose | None = None,
) -> int:
    """Tunes, prints each winner and returns the exit status."""
    done = run_tune(args, shapes, command, dtype, choose)
    return DONE if done is None or conclude(done.summary, args.output) else FAILED


def run_tune(
    args: argparse.Namespace,
    shapes: Sequence[Shape],
    command: str | None,
    dtype: str,
    choose: _Choose | None = None,
    block: Block | None = None,
) -> Tuned | None:
    """Tunes the shapes, or the missed layers of one command's ops, or of any. None in a dry run."""
    deadline, buckets = deadline_in(args.budget), buckets_of(args)
    _check_placement(args)
    missed = None if args.from_misses is None else _missed_keys(args.from_misses, command)
    if os.path.isdir(args.output):
        files.check_writable(args.output)  # Says to name a file.
    output = config_file.Output(args.output)  # A damaged file stops us before any worker.

    def keys_on(cpu: bool) -> list[TuningKey]:
        if missed is not None:
            return plan.around_misses(missed, buckets, cpu)
        return choose(buckets, cpu) if choose else _keys(shapes, buckets, cpu)

    if args.dry_run:
        machine = _planned_machine(args)
        keys = keys_on(machine.is_cpu if machine else args.device == "cpu")
        left = keys if args.force or machine is None else untuned(keys, output, machine)
        blocks = len(list(block.batches(set(keys)))) if block else 0
        if block and machine and not args.force:
            schedule = BlockSchedule(block, keys, args.output, [machine], Settings())
            left = [*left, *(it.key for it in schedule.failures.unsafe)]
            blocks = schedule.count_after(machine.name, left)
        print_plan(keys, left, blocks)
        return None
    if not os.path.exists(args.output):
        files.check_writable(args.output)
    settings = Settings(dtype, EXHAUSTIVE if args.exhaustive else FAST, args.timeout)
    with _workers(args) as workers:
        keys = keys_on(workers[0].machine.is_cpu)
        _check_devices_run(keys, workers)
        session = Session(workers, settings, deadline, progress=True, notify=notice)
        summary = session.tune(keys, output, force=args.force, block=block)
        return Tuned(summary, keys, list(dict.fromkeys(it.machine.name for it in workers)))


def _keys(shapes: Sequence[Shape], buckets: Sequence[int] | None, cpu: bool) -> list[TuningKey]:
    keys = plan.keys_of(shapes, buckets, cpu)
    if cpu and buckets is None:
        note_cpu_ladder(keys)
    return keys


def _missed_keys(path: str, command: str | None) -> list[TuningKey]:
    missed = read_misses(path)
    commands = {op: registry.command_of(op) for op in {key.op for key in missed}}
    known = [key for key in missed if commands[key.op]]
    keys = [key for key in known if command in (None, commands[key.op])]
    if others := len(known) - len(keys):
        notice(f"leaving {counted(others, 'key')} to the other tuning commands; `tune` takes all")
    notice_some(
        [
            f"skipping {excerpt(op)}: this build has no such op"
            for op in sorted(commands)
            if not commands[op]
        ]
    )
    plan.checked(Shape(key.op, key.n, key.k) for key in keys)
    return keys


def _check_placement(args: argparse.Namespace) -> None:
    if args.gpus and (args.ray is not None or args.device == "cpu"):
        raise InputError("--gpus names this machine's GPUs; drop it, or --ray and --device cpu")
    if args.ray_workers and args.ray is None:
        raise InputError("--ray-workers needs --ray")


def _local_devices(args: argparse.Namespace) -> list[int]:
    devices = resolve_device("gpu" if args.gpus else args.device, notice)
    if not args.gpus or _ALL_GPUS in args.gpus:
        return devices
    for gpu in args.gpus:
        if gpu not in devices:
            raise InputError(f"--gpus takes ordinals from 0 to {devices[-1]} here, not {gpu}")
    return list(dict.fromkeys(args.gpus))


@contextmanager
def _workers(args: argparse.Namespace) -> Iterator[list[Worker]]:
    if args.ray is None:
        with local_workers(_local_devices(args)) as workers:
            yield workers
    else:
        from paddle_tune.tuning.ray_workers import ray_workers

        with ray_workers(args.ray, args.device, args.ray_workers, notice) as workers:
            yield workers


def _planned_machine(args: argparse.Namespace) -> Machine | None:
    """None when the plan is for devices that are not here."""
    wants_gpu = args.device == "gpu" or args.gpus
    if args.ray is not None or (wants_gpu and _core.gpu_count() == 0):
        return None
    return Machine.here(_local_devices(args)[0])


def _check_devices_run(keys: Iterable[TuningKey], workers: Sequence[Worker]) -> None:
    for shape in {Shape(key.op, key.n, key.k) for key in keys}:
        reasons = [_core.why_unsupported(*shape, worker.machine.info) for worker in workers]
        if all(reasons):
            raise RuntimeError(reasons[0])
