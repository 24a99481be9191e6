"""Argument parsing that every command shares."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from paddle_tune.errors import InputError, excerpt
from paddle_tune.models import Layer, Model
from paddle_tune.models.presets import PRESETS
from paddle_tune.models.variants import rank_layers
from paddle_tune.printing import notice
from paddle_tune.store.tuning_key import LARGEST_SIZE, Reach

if TYPE_CHECKING:
    from paddle_tune.checkpoint import Variant
    from paddle_tune.tuning.selection import Weights
    from paddle_tune.tuning.serving import Serving

FP8INT4_FLAGS = "op", "ops", "fast_accum", "rounded", "mxfp4"
_MOST_EXPERTS = 2**20  # Plans hold a routing in memory.


class Parser(argparse.ArgumentParser):
    """Takes `--m_max` for a flag declared as `--m-max`, and reports a mistake in one line."""

    def __init__(self, *args: Any, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(*args, **{"allow_abbrev": False, **options})

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        words[:end] = [
            re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)
            for word in words[:end]
        ]
        return super().parse_known_args(words, namespace)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def user_path(text: str) -> str:
    """A shell leaves the ~ of `--output=~/file` as it is."""
    return os.path.expanduser(text)


def whole_number(text: str, least: int = 0, most: int = LARGEST_SIZE) -> int:
    if not re.fullmatch(r"\s*\+?[0-9]{1,10}\s*", text) or not least <= int(text) <= most:
        raise argparse.ArgumentTypeError(
            f"{excerpt(text)} is not a whole number from {least} to {most}"
        )
    return int(text)


def positive_int(text: str) -> int:
    return whole_number(text, least=1)


def add_list(parser: Any, *flags: str, item: Any = positive_int, **options: Any) -> None:
    """Adds a flag that takes `1 2`, `1,2` or `[1, 2]`, and may be repeated. Absent, it is None."""

    class Collect(argparse.Action):
        def __call__(self, _: Any, namespace: Any, values: Any, flag: Any = None) -> None:
            words = " ".join(values).strip("[]").replace(",", " ").split()
            if not words:
                raise argparse.ArgumentError(self, "expected at least one value")
            try:
                items = [item(word) for word in words]
            except (argparse.ArgumentTypeError, ValueError) as error:
                is_swallowed = len(values) > 1 and os.path.exists(values[-1])
                hint = f"; put the path before {flag}, which takes a list" if is_swallowed else ""
                raise argparse.ArgumentError(self, f"{error}{hint}") from None
            earlier = getattr(namespace, self.dest)
            setattr(namespace, self.dest, items if earlier is self.default else earlier + items)

    parser.add_argument(*flags, nargs="+", action=Collect, **options)


def add_choices(parser: Any, flag: str, choices: Sequence[str], help: str) -> None:
    """Adds a list of some of these words."""

    def choice(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{excerpt(text)} is not one of {', '.join(choices)}")
        return text

    add_list(parser, flag, item=choice, metavar="|".join(choices), help=help)


def add_m_arguments(parser: argparse.ArgumentParser) -> None:
    add_list(parser, "--m", metavar="M", help="only the buckets of these row counts")
    parser.add_argument("--m-min", type=positive_int, metavar="A", help="start at A's bucket")
    parser.add_argument("--m-max", type=positive_int, metavar="B", help="end at B's bucket")


def buckets_of(args: argparse.Namespace) -> list[int] | None:
    """The bucket limits that --m, --m-min and --m-max name, or None if none of them is given."""
    from paddle_tune._core import LADDER, bucket  # Commands without these flags need no core.

    if args.m_min is None and args.m_max is None:
        return None if args.m is None else sorted(set(map(bucket, args.m)))
    if args.m is not None:
        raise InputError("give either --m, or --m-min and --m-max")
    first, last = args.m_min or 1, args.m_max or LARGEST_SIZE
    if first > last:
        raise InputError(f"--m-min {first} is above --m-max {last}")
    return [m for m in LADDER if bucket(first) <= m <= bucket(last)]


def add_reach_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, rows, default in (
        ("--max-tokens", "pretuned layers", Reach().tokens),
        ("--max-reqs", "logits", Reach().requests),
    ):
        text = f"the largest M of {rows} (default: {default})"
        parser.add_argument(flag, type=positive_int, metavar="M", help=text)


def reach_of(args: argparse.Namespace) -> Reach:
    """--m and --m-max may go past the default of --max-tokens."""
    tokens = args.max_tokens or max(args.m or [args.m_max or Reach().tokens])
    return Reach(tokens, args.max_reqs or Reach().requests)


def add_model_arguments(
    parser: argparse.ArgumentParser, *, required: bool = False, presets: bool = False
) -> None:
    """--model, --tp and --ep. Each is None when it is not given."""
    names = f"; or a preset: {', '.join(PRESETS)}" if presets else ""
    parser.add_argument(
        "--model",
        type=user_path,
        required=required,
        metavar="FOLDER|PRESET" if presets else "FOLDER",
        help=f"a model's local folder or its config.json, not a hub name{names}",
    )
    parser.add_argument(
        "--tp",
        "--tensor-parallel-size",
        type=positive_int,
        metavar="T",
        help="tensor-parallel size (default: 1)",
    )
    parser.add_argument(
        "--ep",
        "--expert-parallel-size",
        type=positive_int,
        metavar="P",
        help="expert-parallel size; above 1, experts are whole and their count is divided",
    )


def add_layer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--experts",
        type=lambda text: whole_number(text, 1, _MOST_EXPERTS),
        metavar="E",
        help="experts on one GPU, redundant ones included (default: a model's over --ep)",
    )
    parser.add_argument(
        "--unfused", action="store_true", help="a model's q, k, v, gate and up as separate GEMMs"
    )


def layers_of(
    args: argparse.Namespace,
    model: Model,
    override: "Variant | None" = None,
    notify: Callable[[str], None] = notice,
) -> list[Layer]:
    return rank_layers(
        model,
        args.tp or 1,
        args.ep or 1,
        experts=args.experts,
        unfused=args.unfused,
        override=override,
        notify=notify,
    )


def add_serving_arguments(parser: argparse.ArgumentParser) -> None:
    from paddle_tune.tuning import registry, serving  # Needs the core.

    def quantization(text: str) -> str:
        if text not in serving.QUANTIZATIONS:  # Often copied from a `vllm serve` line.
            raise argparse.ArgumentTypeError(
                f"{excerpt(text)} is not one of FastDeploy's {', '.join(serving.QUANTIZATIONS)}; "
                "a quantised checkpoint needs no such flag"
            )
        return text

    group = parser.add_argument_group("how the model is served")
    group.add_argument(
        "--for", dest="server", choices=serving.SERVERS, help="(default: all of them)"
    )
    group.add_argument(
        "--input-format",
        choices=serving.INPUT_FORMATS,
        help="the activations' type (default: the checkpoint's own; 16bit, where the format has "
        "it, once --weight-format, --groupsize or --zero-points is given)",
    )
    group.add_argument(
        "--quantization",
        type=quantization,
        choices=serving.QUANTIZATIONS,
        help="FastDeploy's setting, for a checkpoint that is not quantised",
    )
    group.add_argument(
        "--weight-format",
        choices=serving.WEIGHT_FORMATS,
        help="for every layer (default: the checkpoint's, else int4)",
    )
    layouts = list(dict.fromkeys(op.layout for op in registry.variants()))
    add_choices(group, "--layout", layouts, "only these row layouts (default: the server's)")


def serving_of(args: argparse.Namespace) -> "Serving":
    from paddle_tune.tuning.serving import Serving, Weights

    return Serving(
        args.tp or 1,
        args.ep or 1,
        args.server,
        args.input_format,
        args.quantization,
        Weights.named(args.weight_format, args.groupsize, args.zero_points),
        args.experts,
        args.unfused,
        args.layout,
    )


def names_serving(args: argparse.Namespace) -> bool:
    """Whether a flag is given that only `tune` takes. Those that only `fp8int4` takes clash."""
    from paddle_tune.tuning.serving import check_unmixed

    ours = args.server, args.input_format, args.quantization, args.weight_format, args.layout
    theirs = {name: getattr(args, name, None) for name in FP8INT4_FLAGS}
    check_unmixed(any(ours), theirs)
    return any(ours)


def add_format_arguments(parser: Any) -> None:
    parser.add_argument(
        "--groupsize",
        type=int,
        metavar="G",
        help="32, 64, 128, or -1 for per channel (default: the checkpoint's)",
    )
    parser.add_argument("--zero-points", action="store_true", help="groups with zero points")


def add_variant_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "the 4-bit variant", "Any of these overrides a model's checkpoint, for every layer."
    )
    add_format_arguments(group)
    group.add_argument("--fast-accum", action="store_true", help="the fast_accum=True variant")
    group.add_argument(
        "--rounded", action="store_true", help="with --groupsize 128: weights from round_int4"
    )
    group.add_argument("--mxfp4", action="store_true", help="MXFP4 weights in place of int4")


def weights_of(args: argparse.Namespace) -> "Weights":
    from paddle_tune.tuning.selection import Weights  # Needs the core.

    return Weights(args.groupsize, args.zero_points, args.fast_accum, args.mxfp4, args.rounded)
