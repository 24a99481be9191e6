"""Tune the block-scaled fp8 GEMMs, dense and grouped by expert, for layer sizes or a model.

M is the rows for the dense layout, the rows (with padding) over the number of experts for the
contiguous one, and expected_m for the masked one.
"""

import argparse

from paddle_tune.cli import tuning
from paddle_tune.cli.arguments import add_choices, positive_int
from paddle_tune.errors import InputError
from paddle_tune.tuning import plan, registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tuning.add_tuning_arguments(parser)
    parser.add_argument(
        "--experts", type=positive_int, metavar="E", help="experts on one GPU, with --n and --k"
    )
    add_choices(
        parser, "--layout", registry.choices("grouped", "layout"), "any of them (default: all)"
    )


def run(args: argparse.Namespace) -> int:
    tuning.check_source(args, "experts", "layout")
    ops = plan.ops_of("grouped", layouts=args.layout)
    if args.model is not None:
        if args.experts is not None:
            raise InputError("--model and --ep give the number of experts; drop --experts")
        shapes = tuning.model_shapes(args, ops)
    elif tuning.sizes_of(args) and not args.experts and any("expert" in op.kinds for op in ops):
        raise InputError("the grouped layouts need --experts; give it, or --layout dense")
    else:
        shapes = tuning.shapes_of_sizes(args, ops)
    return tuning.tune_as_asked(args, shapes, "grouped")
