"""List the GEMM shapes that each rank of a model runs, and how its checkpoint holds them."""

import argparse
import json

from paddle_tune.cli.arguments import add_layer_arguments, add_model_arguments, layers_of
from paddle_tune.models.presets import find_model
from paddle_tune.printing import notice, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, required=True, presets=True)
    add_layer_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(args: argparse.Namespace) -> int:
    layers = layers_of(args, find_model(args.model, args.tp or 1, args.ep or 1))
    if args.json:
        rows = [
            {
                "layer": layer.name,
                "kind": layer.kind,
                "n": layer.n,
                "k": layer.k,
                "experts": layer.experts,
                "supported": layer.supported,
            }
            | ({"variant": layer.variant.name} if layer.variant else {})
            for layer in layers
        ]
        print(json.dumps(rows, indent=2))
    else:
        has_variants = any(layer.variant for layer in layers)
        print_table(
            ["layer", "kind", "N", "K", "experts", "supported"] + ["variant"] * has_variants,
            (
                [it.name, it.kind, it.n, it.k, it.experts or "-", "yes" if it.supported else "no"]
                + ([it.variant.name] if it.variant else [])
                for it in layers
            ),
        )
    for layer in layers:
        if not layer.supported:
            notice(layer.problem)
    return 0
