"""Tune the GEMMs of fp8 and 4-bit weights, dense and grouped by expert, for sizes or a model.

A model's layers are tuned in the variants that its checkpoint holds, unless a flag names one.
Adds each winner to the op-config file as it is found, so a rerun does only what is left.
"""

import argparse

from paddle_tune.cli import tuning
from paddle_tune.cli.arguments import (
    add_choices,
    add_layer_arguments,
    add_variant_arguments,
    weights_of,
)
from paddle_tune.errors import InputError
from paddle_tune.tuning import registry, selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tuning.add_tuning_arguments(parser)
    add_layer_arguments(parser)
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16"),
        default="bfloat16",
        help="of the output; one entry serves both (default: bfloat16)",
    )
    add_variant_arguments(parser)
    add_choices(
        parser,
        "--layout",
        registry.choices("fp8int4", "layout"),
        "any of them (default: all for a model; for sizes, dense, or with --experts the others)",
    )


def run(args: argparse.Namespace) -> int:
    variant_flags = "groupsize", "zero-points", "fast-accum", "rounded", "mxfp4"
    tuning.check_source(args, *variant_flags, "experts", "layout")
    weights = weights_of(args)
    asks_for_experts = args.experts or set(args.layout or ()) - {"dense"}
    if args.fast_accum and asks_for_experts:
        raise InputError("experts have no fast accumulation; drop --fast-accum")
    if args.rounded and asks_for_experts:
        raise InputError("experts have no rounded form; drop --rounded")
    if args.model is not None:
        shapes = tuning.model_shapes(args, "fp8int4", weights)
    else:
        layouts = args.layout or (["offsets", "masked"] if args.experts else ["dense"])
        shapes = tuning.shapes_of_sizes(args, selection.ops_of("fp8int4", weights, layouts))
    return tuning.tune_as_asked(args, shapes, "fp8int4", args.dtype)
