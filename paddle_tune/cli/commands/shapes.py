"""List the GEMM shapes that each rank of a model runs."""

import argparse
import json

from paddle_tune.cli.arguments import add_model_arguments
from paddle_tune.models import load_layers
from paddle_tune.printing import notice, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, required=True, presets=True)
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(args: argparse.Namespace) -> int:
    layers = load_layers(args.model, args.tp or 1, args.ep or 1)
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
            for layer in layers
        ]
        print(json.dumps(rows, indent=2))
    else:
        print_table(
            ("layer", "kind", "N", "K", "experts", "supported"),
            (
                (it.name, it.kind, it.n, it.k, it.experts or "-", "yes" if it.supported else "no")
                for it in layers
            ),
        )
    for layer in layers:
        if not layer.supported:
            notice(layer.problem)
    return 0
