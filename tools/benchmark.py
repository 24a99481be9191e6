"""Times paddle_tune and every installed peer in one run, on a GPU. Needs torch, and no Paddle.

The method is in docs/performance.md. Cells that the op-config file lacks are tuned first.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.suite import cases, compiling, summary


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every row here")
    parser.add_argument("--configs", type=Path, metavar="FILE", help="op-config file to use")
    parser.add_argument("--op", nargs="+", choices=cases.OPS, help="only these")
    parser.add_argument("--variant", nargs="+", choices=cases.VARIANTS, help="only these")
    parser.add_argument("--m", nargs="+", type=int, help="only rows with these M")
    parser.add_argument("--no-second-set", action="store_true", help="only the layer set")
    parser.add_argument("--summarise", type=Path, metavar="FILE", help="read rows; time nothing")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="speed-up against M (matplotlib)")
    jobs = min(len(os.sched_getaffinity(0)), 14)  # Each takes a few GiB of the GPU's memory.
    parser.add_argument("--jobs", type=int, default=jobs, help="processes that compile the peers")
    return parser.parse_args()


def is_wanted(case: cases.Case, args: argparse.Namespace) -> bool:
    filters = [(case.op, args.op), (case.variant, args.variant), (case.m, args.m)]
    if args.no_second_set and (case.n, case.k) in cases.SECOND_SET:
        return False
    return all(wanted is None or value in wanted for value, wanted in filters)


def measure(args: argparse.Namespace) -> summary.Results:
    from benchmarks.suite import running

    wanted = [case for case in cases.all_cases() if is_wanted(case, args)]
    results: summary.Results = {"device": running.device_name(), "rows": []}
    compiling.compile_peers(wanted, args.jobs)
    with tempfile.TemporaryDirectory() as folder:
        for row in running.rows(wanted, args.configs or Path(folder, "configs.json")):
            results["rows"].append(row)
            print(summary.line_of(row), file=sys.stderr)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1) + "\n")
    return results


def main() -> int:
    args = parse_arguments()
    try:
        results = json.loads(args.summarise.read_text()) if args.summarise else measure(args)
        print(summary.tables(results))
        if args.plot:
            from benchmarks.suite.plot import plot

            plot(results, args.plot)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"benchmark: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
