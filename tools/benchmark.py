"""Times paddle_tune and every installed peer in one run, on a GPU. Needs torch, and no Paddle.

The method is in docs/performance.md. Cells that the op-config file lacks are tuned first.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.suite import cases, selection, summary, supervisor


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every row here")
    parser.add_argument("--configs", type=Path, metavar="FILE", help="op-config file to use")
    parser.add_argument("--summarise", type=Path, metavar="FILE", help="read rows; time nothing")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="speed-up against M (matplotlib)")
    jobs = min(len(os.sched_getaffinity(0)), 14)  # Each may take a few GiB of the GPU's memory.
    parser.add_argument("--jobs", type=int, default=jobs, help="processes that compile the peers")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=list(cases.PEERS),
        default=list(cases.PEERS),
        metavar="NAME",
        help="time only these beside our tuned op, or none: %(choices)s",
    )
    parser.add_argument(
        "--dependent-only",
        action="store_true",
        help="do not also try the peers without dependent launch; it halves Humming's compiling",
    )
    selection.add_arguments(parser)
    return parser


def measure(chosen: list[cases.Case], args: argparse.Namespace) -> summary.Results:
    with tempfile.TemporaryDirectory() as folder:
        configs = args.configs or Path(folder, "configs.json")
        job = supervisor.Job(chosen, args.peers, configs, args.jobs, args.dependent_only)
        run = supervisor.Supervisor(job)
        for row in run.rows():
            summary.notify(summary.lines_of(row))
            if args.json:
                args.json.write_text(json.dumps(run.results, indent=1) + "\n")
    return run.results


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    try:
        chosen = selection.chosen_cases(args)
    except ValueError as error:
        parser.error(str(error))
    try:
        results = (
            json.loads(args.summarise.read_text()) if args.summarise else measure(chosen, args)
        )
        print(summary.tables(results))
        if args.plot:
            from benchmarks.suite.plot import plot

            plot(results, args.plot)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        summary.notify(f"benchmark: {error}")
        return 1
    failed = sum(any(map(supervisor.is_ours, row.get("left_out", ()))) for row in results["rows"])
    if failed:
        summary.notify(f"benchmark: an op of ours failed in {failed} rows; see their `left_out`")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
