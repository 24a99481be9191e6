"""Write FastDeploy's list of DeepGEMM kernels to pre-compile.

Masked kernels are included unless --ep 1 is given. A rerun replaces the file.
"""

import argparse
import os

from paddle_tune.cli.arguments import add_model_arguments
from paddle_tune.models import deepgemm, load_model
from paddle_tune.models.fields import locate
from paddle_tune.printing import counted, notice
from paddle_tune.store import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, required=True)
    parser.add_argument(
        "--has-shared-experts",
        type=str.capitalize,
        choices=("True", "False"),
        help="include the shared experts' shapes (default: as config.json says)",
    )
    parser.add_argument(
        "--output",
        default="./deep_gemm_pre_compile_config.jsonl",
        metavar="FILE",
        help="default: %(default)s",
    )


def run(args: argparse.Namespace) -> int:
    model = load_model(args.model)
    files.check_replaceable(args.output, [locate(args.model)], own_mark='"N"')
    if args.has_shared_experts == "False":
        model = deepgemm.without_shared_experts(model)
    elif args.has_shared_experts == "True" and not deepgemm.has_shared_experts(model):
        model = deepgemm.with_assumed_shared_experts(model)
        outcome = "assuming two" if deepgemm.has_shared_experts(model) else "adding none"
        notice(f"config.json names no shared experts; {outcome}")

    sections = deepgemm.sections(model, args.tp or 1, args.ep)
    lines = list(deepgemm.lines(sections))
    files.replace_file(args.output, "".join(lines).encode())

    level = os.environ.get("PRE_COMPILE_LOG_LEVEL", "INFO").upper()
    if level == "DEBUG":
        for section, layers in sections.items():
            notice(f"{section} (N, K): {[(layer.n, layer.k) for layer in layers]}")
    if level not in ("WARN", "WARNING", "ERROR", "CRITICAL", "FATAL"):
        shapes = ", ".join(f"{len(layers)} {section}" for section, layers in sections.items())
        notice(f"wrote {counted(len(lines), 'kernel')} to {args.output} (shapes: {shapes})")
    return 0
