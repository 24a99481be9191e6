"""Tune the block-scaled fp8 GEMMs, dense and grouped by expert, for layer sizes or a model.

M is the rows for the dense layout, the rows (with padding) over the number of experts for the
contiguous one, and expected_m for the masked one.
"""

import argparse

from paddle_tune import _core
from paddle_tune.cli import tuning
from paddle_tune.cli.arguments import add_choices, positive_int
from paddle_tune.errors import InputError
from paddle_tune.tuning import plan
from paddle_tune.tuning.pretune_plan import is_pretuned


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tuning.add_tuning_arguments(parser)
    parser.add_argument(
        "--experts", type=positive_int, metavar="E", help="experts on one GPU, with --n and --k"
    )
    add_choices(parser, "--layout", plan.LAYOUTS, "any of them (default: all)")


def run(args: argparse.Namespace) -> int:
    tuning.check_source(args, "experts", "layout")
    if args.model is None:
        shapes = _shapes_of_sizes(args)
    elif args.experts is not None:
        raise InputError("--model and --ep give the number of experts; drop --experts")
    else:
        layers = tuning.layers_of(args, "grouped", args.layout)
        shapes = plan.model_shapes(layers, "grouped", layouts=args.layout)
    return tuning.tune_as_asked(
        args, shapes, lambda op: not (plan.is_fp8int4(op) or is_pretuned(op))
    )


def _shapes_of_sizes(args: argparse.Namespace) -> list[plan.Shape]:
    sizes, layouts = tuning.sizes_of(args), args.layout or plan.LAYOUTS
    if sizes and args.experts is None and set(layouts) != {"dense"}:
        raise InputError("the grouped layouts need --experts; give it, or --layout dense")
    return plan.checked(
        plan.Shape(_core.fp8_block_op(layout, 1 if layout == "dense" else args.experts), n, k)
        for n, k in sizes
        for layout in layouts
    )
