"""The flags that choose among the benchmark's cases."""

import argparse

from . import cases
from .cases import Case


def add_arguments(parser: argparse.ArgumentParser) -> None:
    variants = list(dict.fromkeys(case.variant for case in cases.all_cases()))
    group = parser.add_argument_group("which cells")
    group.add_argument("--op", nargs="+", choices=cases.OPS, help="only these")
    group.add_argument("--variant", nargs="+", choices=variants, metavar="NAME", help="%(choices)s")
    group.add_argument("--regime", nargs="+", choices=list(cases.REGIMES), help="only these")
    group.add_argument("--m", nargs="+", type=int, help="only rows with these M, or tokens")
    group.add_argument("--no-second-set", action="store_true", help="only the layer set")
    group.add_argument("--seed", type=int, help="draw the between cells' M at random from this")
    models = group.add_mutually_exclusive_group()
    models.add_argument(
        "--model", nargs="+", choices=list(cases.MOE_MODELS), help="only these models' experts"
    )
    models.add_argument(
        "--moe-sizes",
        nargs=4,
        type=int,
        metavar=("EXPERTS", "TOP_K", "HIDDEN", "INTERMEDIATE"),
        help="only the experts of another model, as one rank holds them",
    )


def _is_wanted(case: Case, args: argparse.Namespace) -> bool:
    in_second_set = case.op in ("fp8int4", "fp8fp4") and (case.n, case.k) in cases.SECOND_SET
    if args.no_second_set and in_second_set:
        return False
    if args.moe_sizes and not case.model:
        return False
    filters = {name: getattr(args, name) for name in ("op", "variant", "regime", "m", "model")}
    return all(wanted is None or getattr(case, name) in wanted for name, wanted in filters.items())


def chosen_cases(args: argparse.Namespace) -> list[Case]:
    sizes = cases.BETWEEN_SIZES if args.seed is None else cases.random_sizes(args.seed)
    models = cases.MOE_MODELS
    if args.moe_sizes:
        model = cases.MoeModel(*args.moe_sizes)
        if min(model) < 1 or model.top_k > model.experts:
            raise ValueError(f"--moe-sizes must be positive, with TOP_K at most EXPERTS: {model}")
        if model.hidden % 128 or model.intermediate % 128:
            raise ValueError(f"--moe-sizes needs HIDDEN and INTERMEDIATE in 128s: {model}")
        models = {"custom": model}
    chosen = [case for case in cases.all_cases(sizes, models) if _is_wanted(case, args)]
    if not chosen:
        raise ValueError("no cell passes all of these filters; drop one")
    return chosen
