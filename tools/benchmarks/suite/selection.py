"""The flags that choose among the benchmark's cases."""

import argparse
import re

from . import cases
from .cases import Case


def _shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
    if not match or int(match[1]) % 16 or int(match[2]) % 16:
        raise argparse.ArgumentTypeError(f"{text!r} is not NxK in multiples of 16, like 5120x2048")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    every = *cases.dense_cases(), *cases.expert_cases(cases.MOE_MODELS), *cases.other_cases()
    variants = list(dict.fromkeys(case.variant for case in every))
    only = parser.add_argument_group("only the cells with one of these").add_argument
    only("--op", nargs="+", choices=cases.OPS)
    only("--variant", nargs="+", choices=variants, metavar="NAME", help="%(choices)s")
    only("--regime", nargs="+", choices=list(cases.REGIMES))
    only("--m", nargs="+", type=int, help="M, or tokens")
    only("--model", nargs="+", choices=list(cases.MOE_MODELS))
    other = parser.add_argument_group("other cells than the usual ones").add_argument
    other("--no-second-set", action="store_true", help="of the dense shapes, only the layer set")
    other("--shapes", nargs="+", type=_shape, default=[], metavar="NxK", help="only these layers")
    other(
        "--moe-sizes",
        nargs=4,
        type=int,
        action="append",
        default=[],
        metavar=("EXPERTS", "TOP_K", "HIDDEN", "INTERMEDIATE"),
        help="only these experts, as one rank holds them; repeat it for several models",
    )
    other("--other-m", nargs="+", type=int, default=[], metavar="M", help="in place of the usual M")
    other("--skewed", action="store_true", help="route tokens by Zipf's law, and not evenly")
    other("--seed", type=int, help="draw the between cells' M at random from this")


def _model(sizes: list[int]) -> cases.MoeModel:
    model = cases.MoeModel(*sizes)
    if min(model) < 1 or model.top_k > model.experts:
        raise ValueError(f"--moe-sizes must be positive, with TOP_K at most EXPERTS: {model}")
    if model.hidden % 128 or model.intermediate % 128:
        raise ValueError(f"--moe-sizes needs HIDDEN and INTERMEDIATE in 128s: {model}")
    return model


def _skewed(case: Case) -> Case:
    is_even = case.top_k and not case.has("skewed")
    return case._replace(variant=f"{case.variant}_skewed") if is_even else case


def chosen_cases(args: argparse.Namespace) -> list[Case]:
    if min(args.other_m, default=1) < 1:
        raise ValueError(f"--other-m must be positive, not {min(args.other_m)}")
    between = cases.BETWEEN_SIZES if args.seed is None else cases.random_sizes(args.seed)
    shapes = args.shapes or (cases.LAYER_SET if args.no_second_set else [])
    dense = cases.dense_cases(shapes, args.other_m, between)
    if args.shapes or args.moe_sizes:
        models = {"x".join(map(str, sizes)): _model(sizes) for sizes in args.moe_sizes}
        every = [*(dense if args.shapes else []), *cases.expert_cases(models, args.other_m)]
    else:
        experts = cases.expert_cases(cases.MOE_MODELS, args.other_m)
        every = [*dense, *experts, *cases.other_cases(args.other_m)]
    for name in "op", "variant", "regime", "m", "model":
        if wanted := getattr(args, name):
            every = [case for case in every if getattr(case, name) in wanted]
    if not every:
        raise ValueError("no cell passes all of these filters; drop one")
    return list(dict.fromkeys(map(_skewed, every))) if args.skewed else every
