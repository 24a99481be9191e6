"""Tune the fp8 x int4 GEMM for layer sizes or a model.

Adds each winner to the op-config file as it is found, so a rerun does only what is left.
"""

import argparse

from paddle_tune.cli import tuning
from paddle_tune.tuning import plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tuning.add_tuning_arguments(parser)
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16"),
        default="bfloat16",
        help="of the output; one entry serves both (default: bfloat16)",
    )
    parser.add_argument(
        "--groupsize", type=int, metavar="G", help="32, 64 or 128 (default: -1, per channel)"
    )
    parser.add_argument("--zero-points", action="store_true", help="groups with zero points")
    parser.add_argument("--fast-accum", action="store_true", help="the fast_accum=True variant")


def run(args: argparse.Namespace) -> int:
    tuning.check_source(args, "groupsize", "zero-points", "fast-accum")
    ops = plan.ops_of("fp8int4", args.groupsize, args.zero_points, args.fast_accum)
    if args.model is None:
        shapes = tuning.shapes_of_sizes(args, [op for op in ops if "dense" in op.kinds])
    else:
        shapes = tuning.model_shapes(args, ops)
    return tuning.tune_as_asked(args, shapes, "fp8int4", args.dtype)
