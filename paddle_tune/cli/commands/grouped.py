"""Tune the block-scaled fp8 GEMMs, dense and grouped by expert, for layer sizes or a model.

M is the rows for the dense layout, the rows (with padding) over the number of experts for the
contiguous one, expected_m for the masked one, and the rows for every 64 experts for offsets.
"""

import argparse

from paddle_tune.cli import tuning
from paddle_tune.cli.arguments import add_choices, add_layer_arguments
from paddle_tune.tuning import registry, selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tuning.add_tuning_arguments(parser)
    add_layer_arguments(parser)
    add_choices(
        parser,
        "--layout",
        registry.choices("grouped", "layout"),
        "any of them (default: the first three, and for an fp8 checkpoint all); moe uses offsets",
    )
    parser.add_argument(
        "--all-layers", action="store_true", help="take them as fp8, whatever the checkpoint says"
    )


def run(args: argparse.Namespace) -> int:
    tuning.check_source(args, "experts", "layout", "all-layers")
    if args.model is None:
        shapes = tuning.shapes_of_sizes(args, selection.ops_of("grouped", layouts=args.layout))
    else:
        shapes = tuning.model_shapes(args, "grouped", as_stored=not args.all_layers)
    return tuning.tune_as_asked(args, shapes, "grouped")
