"""Tune a model, verify the result, and leave a folder that is ready to ship.

The folder gets fastdeploy_op_configs.json, its measurement log, report.html and, once the file
has passed, verify.json. A rerun tunes only what is left.
"""

import argparse
import contextlib
import io
import json
import sys
from pathlib import Path

from paddle_tune import cli
from paddle_tune.cli.arguments import Parser, add_model_arguments, add_rung_arguments, rungs_of
from paddle_tune.errors import InputError
from paddle_tune.models import load_model
from paddle_tune.printing import notice, notice_some
from paddle_tune.store import config_file, files
from paddle_tune.tuning import plan


def parse_arguments() -> argparse.Namespace:
    parser = Parser(description=__doc__)
    add_model_arguments(parser, required=True)
    add_rung_arguments(parser)
    parser.add_argument(
        "--output-dir", type=Path, default=Path("release"), help="default: %(default)s"
    )
    parser.add_argument(
        "--ops",
        choices=("fp8int4", "grouped", "both"),
        help="the tuning commands to run (default: fp8int4, or both for a model with experts)",
    )
    parser.add_argument("--groupsize", type=int, default=-1, help="of the int4 weights")
    parser.add_argument("--zero-points", action="store_true", help="groups with zero points")
    parser.add_argument("--fast-accum", action="store_true", help="the fast_accum=True variant")
    parser.add_argument("--device", choices=("auto", "gpu", "cpu"), default="auto")
    return parser.parse_args()


def release() -> int:
    args = parse_arguments()
    tp, ep, rungs = args.tp or 1, args.ep or 1, rungs_of(args)
    layers = load_model(args.model).layers(tp, ep)
    choice = args.ops or ("both" if any(layer.experts for layer in layers) else "fp8int4")
    commands = ["fp8int4", "grouped"] if choice == "both" else [choice]
    scales = args.groupsize, args.zero_points, args.fast_accum
    served = [op for command in commands for op in plan.ops_of(command, *scales)]
    ops = {shape.op for shape in plan.model_shapes(layers, served)}
    shared = [f"--model={args.model}", f"--tp={tp}", f"--ep={ep}", f"--device={args.device}"]
    shared += ["--m", *map(str, rungs)] if rungs else []
    variant = [f"--groupsize={args.groupsize}", *(["--zero-points"] if args.zero_points else [])]
    variant += ["--fast-accum"] if args.fast_accum else []

    folder = args.output_dir.absolute()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output-dir {args.output_dir} is a file; name a folder")
    folder.mkdir(parents=True, exist_ok=True)
    artefact, certificate = str(folder / config_file.DEFAULT_PATH), folder / "verify.json"
    certificate.unlink(missing_ok=True)  # It vouched for an earlier file.

    for command in commands:
        own = variant if command == "fp8int4" else []
        if status := cli.main([command, *shared, *own, "--output", artefact]):
            return status
    if status := cli.main(["report", artefact, "--output", str(folder / "report.html")]):
        return status
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = cli.main(["verify", artefact, *shared, "--json", "--op", *sorted(ops)])
    verdict = json.loads(printed.getvalue() or "{}")
    for kind in ("warning", "problem"):
        notice_some([f"{kind}: {remark['message']}" for remark in verdict.get(f"{kind}s", [])])
    if status:
        notice(f"{artefact} did not pass verify; do not ship it")
        return status
    files.replace_file(certificate, printed.getvalue().encode())
    print(f"verified; serve with FLAGS_fastdeploy_op_configs={artefact}")
    return cli.DONE


if __name__ == "__main__":
    sys.exit(cli.guarded(release))
