"""Tune every call that a served model makes, verify the file, and show how to turn it on.

Each layer is tuned in the checkpoint's own format and activation type. Without --for, the file
serves vLLM, FastDeploy and transformers alike. For small batches, and a server's graph sizes, the
configs are then chosen by the time of a whole block. A rerun does only what is left.
In place of a model, it also takes layer sizes or a list of misses.
"""

import argparse
import os
import shlex
from collections.abc import Sequence
from statistics import geometric_mean

from paddle_tune.cli import DONE, FAILED, tuning
from paddle_tune.cli.arguments import (
    add_format_arguments,
    add_layer_arguments,
    add_serving_arguments,
    buckets_of,
    serving_of,
)
from paddle_tune.errors import InputError
from paddle_tune.models import Layer, load_model
from paddle_tune.printing import counted, notice, notice_some, print_table
from paddle_tune.release.coverage import Requirement
from paddle_tune.release.verify import verify_file
from paddle_tune.runtime.state import CONFIGS_VARIABLE
from paddle_tune.store import log
from paddle_tune.store.results import read_results
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning import tables
from paddle_tune.tuning.blocks.plan import LARGEST_DECODE_M, Block
from paddle_tune.tuning.op import Call, Shape
from paddle_tune.tuning.serving import Serving, Weights, plan_serving


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", metavar="MODEL", help="a model's local folder or its config.json"
    )
    add_serving_arguments(parser)
    add_format_arguments(parser)
    add_layer_arguments(parser)
    tuning.add_tuning_arguments(parser)
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16"),
        help="of the timed calls; one entry serves both (default: the model's, else bfloat16)",
    )


def run(args: argparse.Namespace) -> int:
    if args.folder is not None and args.model is not None:
        raise InputError("give the model once, as MODEL or as --model")
    args.model = args.model if args.folder is None else args.folder
    if args.model is args.n is args.k is args.from_misses is None:
        raise InputError("name a model's folder, as in `paddle-tune tune MODEL`")
    formats = "weight-format", "input-format", "groupsize", "zero-points"
    tuning.check_source(args, *formats, "experts", "layout")
    if args.model is None and (args.server or args.quantization):
        raise InputError("--for and --quantization say how a model is served; give MODEL")
    serving, dtype = serving_of(args), args.dtype
    if args.model is None:
        calls, layers, block = _calls_of_sizes(args, serving), list[Layer](), None
    else:
        model = load_model(args.model)
        calls, notes, layers, block = plan_serving(model, serving)
        dtype = dtype or (model.dtype if model.dtype == "float16" else None)
        notice_some(notes)

    shapes = [call.shape for call in calls]
    done = tuning.run_tune(args, shapes, None, dtype or "bfloat16", block=block)
    if done is None:
        return DONE
    if not tables.summarize(done.summary, args.output):
        return FAILED
    if not os.path.exists(args.output):  # There was nothing to tune, or no time.
        return DONE
    if block:
        _print_block_gains(args.output, done, block)
    _print_gains(args.output, done, calls)
    wanted = Requirement(layers, None, buckets_of(args), planned=calls, is_exact=True)
    if done.summary.unfinished:
        notice("the file is not complete yet, so it was not verified")
    elif not _verify(args.output, done.devices, wanted if calls else None):
        return FAILED
    print(f"export {CONFIGS_VARIABLE}={shlex.quote(os.path.abspath(args.output))}")
    return DONE


def _calls_of_sizes(args: argparse.Namespace, serving: Serving) -> list[Call]:
    weights = (serving.weights or Weights("int4"))._replace(input_format=serving.input_format)
    is_dense = not args.experts
    ops = [
        op
        for op in weights.ops()
        if (op.layout in args.layout if args.layout else (op.layout == "dense") == is_dense)
    ]
    if not ops:
        raise InputError(f"{weights.format} weights have no {args.layout[0]} layout")
    return [Call(f"{it.n}x{it.k}", it) for it in tuning.shapes_of_sizes(args, ops)]


def _print_gains(path: str, done: tuning.Tuned, calls: Sequence[Call]) -> None:
    """Also of the keys that an earlier run tuned, as far as the log has them."""
    keys, layers = set(done.keys), {call.shape: call.layer for call in calls}
    by_shape: dict[Shape, list[log.Winner]] = {}
    for device, key, _, winner in read_results(path).results:
        if key in keys and device in done.devices and winner and winner.untuned_us:
            by_shape.setdefault(Shape(key.op, key.n, key.k), []).append(winner)
    if by_shape:
        header = "layer", "op", "N", "K", "keys", f"M <= {LARGEST_DECODE_M}", "every M", "at most"
        rows = [[layers.get(it, "-"), *it, len(own), *_gains(own)] for it, own in by_shape.items()]
        print_table(header, rows)
        *_, mean, most = _gains([winner for own in by_shape.values() for winner in own])
        print(f"speed-up over untuned: {mean} in the geometric mean, and at most {most}")


def _print_block_gains(path: str, done: tuning.Tuned, block: Block) -> None:
    """Another model's block may share some keys, so a timing counts only if it had them all."""
    timed: dict[tuple[str, int, float], set[TuningKey]] = {}
    for it in log.Reader(log.path_for(path), missing_ok=True):
        if isinstance(it, log.Winner) and it.block_us and it.block_untuned_us:
            timing = it.device, it.tokens, it.block_untuned_us / it.block_us
            timed[timing] = timed.pop(timing, set()) | {it.key}  # The latest comes last.
    own = {it.tokens: {s.key for s in it.spans.values()} for it in block.batches(set(done.keys))}
    gains = {
        (device, tokens): gain
        for (device, tokens, gain), keys in timed.items()
        if device in done.devices and tokens in own and own[tokens] <= keys
    }
    if gains:
        sizes = counted(len({tokens for _, tokens in gains}), "batch size")
        print(
            f"a whole block's speed-up over untuned, at {sizes}: "
            f"{geometric_mean(gains.values()):.2f}x in the geometric mean, "
            f"and at most {max(gains.values()):.2f}x"
        )


def _gains(winners: Sequence[log.Winner]) -> list[str]:
    gains = [it.bucket_speedup or it.untuned_us / it.us for it in winners]
    decode = [gain for gain, it in zip(gains, winners, strict=True) if it.key.m <= LARGEST_DECODE_M]
    means = [f"{geometric_mean(some):.2f}x" if some else "-" for some in (decode, gains)]
    return [*means, f"{max(gains):.2f}x"]


def _verify(path: str, devices: Sequence[str], wanted: Requirement | None) -> bool:
    passed = True
    for device in devices:
        verdict = verify_file(path, device, wanted)
        notice_some([f"warning: {remark.message}" for remark in verdict.warnings])
        notice_some([f"problem: {remark.message}" for remark in verdict.problems])
        (summary,) = verdict.devices
        if verdict.problems:
            notice(f"{path} did not pass verify for {device}")
            passed = False
        else:
            entries = counted(summary.entries, "entry", "entries")
            print(f"verified {entries} for {device}, {summary.outputs_checked} by their output")
    return passed
