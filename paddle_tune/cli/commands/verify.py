"""Check that a server will use an op-config file, and get right answers with it.

The file must parse, have entries for the device, and name only configs that this build has.
With --model it must cover the model. On a device that is here, each entry's output is checked.
Exits with 0 if all is well, 1 if a check fails, and 2 if the file is damaged.
"""

import argparse
import json
import os
from contextlib import suppress
from dataclasses import asdict

from paddle_tune import __version__, _core
from paddle_tune.cli.arguments import (
    FP8INT4_FLAGS,
    add_layer_arguments,
    add_list,
    add_m_arguments,
    add_model_arguments,
    add_reach_arguments,
    add_serving_arguments,
    add_variant_arguments,
    buckets_of,
    layers_of,
    names_serving,
    reach_of,
    serving_of,
    user_path,
    weights_of,
)
from paddle_tune.errors import InputError
from paddle_tune.models.presets import find_model
from paddle_tune.models.variants import without_variants
from paddle_tune.printing import counted, first_few, printable
from paddle_tune.release.coverage import Requirement
from paddle_tune.release.verify import Verdict, verify_file
from paddle_tune.store.config_file import DEFAULT_PATH
from paddle_tune.tuning.serving import plan_serving

FORMAT = "paddle_tune.verify/1"
_MODEL_FLAGS: tuple[str, ...] = "tp", "ep", "op", "max_tokens", "max_reqs", "experts", "unfused"
_MODEL_FLAGS += ("groupsize", "zero_points", "fast_accum", "rounded", "mxfp4")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        type=user_path,
        default=DEFAULT_PATH,
        metavar="FILE",
        help="an op-config file (default: %(default)s)",
    )
    add_model_arguments(parser, presets=True)
    add_layer_arguments(parser)
    add_serving_arguments(parser)
    add_variant_arguments(parser)
    add_list(
        parser,
        "--op",
        item=str,
        metavar="OP",
        help="the ops to cover the model with, as keys spell them "
        "(default: those of `tune`, or else those that the file was tuned for)",
    )
    add_m_arguments(parser)
    add_reach_arguments(parser)
    parser.add_argument(
        "--device",
        default="auto",
        help="auto, gpu, cpu, or the name of a device that need not be here (default: auto)",
    )
    parser.add_argument("--no-run", action="store_true", help="do not check outputs")
    parser.add_argument("--strict", action="store_true", help="fail on a warning too")
    parser.add_argument("--json", action="store_true", help="print a JSON object")


def run(args: argparse.Namespace) -> int:
    if os.path.isdir(args.file):
        raise InputError(f"{args.file} is a folder; name an op-config file, and a model as --model")
    buckets, model = buckets_of(args), None
    if args.model is not None:
        model = _requirement(args, buckets)
    elif buckets or names_serving(args) or any(getattr(args, flag) for flag in _MODEL_FLAGS):
        raise InputError(
            "--tp, --ep, --op and the flags for M, layers and variants say how to cover a model; "
            "give --model"
        )
    verdict = verify_file(args.file, args.device, model, run=not args.no_run)
    passed = not verdict.problems and not (args.strict and verdict.warnings)
    if args.json:
        document = {
            "format": FORMAT,
            "ok": passed,
            "file": args.file,
            "sha256": verdict.sha256,
            "version": __version__,
            "kernel_version": _core.build_info()["kernel_version"],
            "model": args.model,
            "tp": model and (args.tp or 1),
            "ep": model and (args.ep or 1),
            "m": buckets,
            "for": args.server,
            "input_format": args.input_format,
            "quantization": args.quantization,
            "devices": [asdict(summary) for summary in verdict.devices],
            "problems": [remark._asdict() for remark in verdict.problems],
            "warnings": [remark._asdict() for remark in verdict.warnings],
        }
        print(json.dumps(document, indent=2))
    else:
        for line in _lines(verdict, args.file, passed):
            print(printable(line))
    return 0 if passed else 1


def _requirement(args: argparse.Namespace, buckets: list[int] | None) -> Requirement:
    model = find_model(args.model, args.tp or 1, args.ep or 1)
    if names_serving(args):
        calls, _, layers, _ = plan_serving(model, serving_of(args))
        return Requirement(layers, None, buckets, planned=calls, is_exact=True)
    override, calls = weights_of(args).override(), []
    layers = layers_of(args, model, override)
    layers = without_variants(layers) if override and args.op else layers
    if not any(getattr(args, flag, None) for flag in FP8INT4_FLAGS):
        with suppress(InputError):  # The verdict names the layers that no op takes.
            calls = plan_serving(model, serving_of(args)).calls
    flags = args.fast_accum, args.rounded
    return Requirement(
        layers, args.op, buckets, reach_of(args), *flags, calls, is_overridden=bool(override)
    )


def _lines(verdict: Verdict, path: str, passed: bool) -> list[str]:
    lines = []
    for it in verdict.devices:
        entries = counted(it.entries, "entry", "entries")
        lines.append(f"{it.device}: {entries}, {it.usable} usable, {it.outputs_checked} run")
        if it.required:
            covered = it.required - len(it.missing)
            lines.append(
                f"  has {covered} of the {it.required} required keys ({', '.join(it.ops)})"
            )
            if it.not_required:
                others = counted(it.not_required, "key")
                lines.append(f"  not required: {others} of the model at other M")
    lines += first_few([f"warning: {remark.message}" for remark in verdict.warnings])
    lines += first_few([f"problem: {remark.message}" for remark in verdict.problems])
    if any(it.missing for it in verdict.devices):
        lines.append(
            "Tune the missing keys, or say what you serve with --tp, --ep, --for, --op and --m-max."
        )
    counts = counted(len(verdict.problems), "problem"), counted(len(verdict.warnings), "warning")
    if not passed:
        outcome = "failed"
    elif not any(it.entries for it in verdict.devices):
        outcome = "has only sweeps for the device, which verify cannot run, so nothing was checked"
    elif not any(it.outputs_checked for it in verdict.devices):
        outcome = "has usable configs, but no output was checked"
    else:
        outcome = "passed"
    return [*lines, f"{path} {outcome}: {', '.join(counts)}"]
