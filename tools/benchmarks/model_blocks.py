"""Times what a model gains: a few of its blocks, whole but for attention itself.

Also times a dense MLP over its two GEMMs. It needs a GPU, torch and Triton, and tunes the cells
that the op-config file lacks. The method is in docs/performance.md.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from suite.blocks import models, tables
from suite.summary import lines_of, notify
from suite.supervisor import Job, Supervisor, is_ours

PEER_SECONDS = 30


def make_parser() -> argparse.ArgumentParser:
    parser, rivals = argparse.ArgumentParser(description=__doc__), list(tables.RIVALS)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every row here")
    parser.add_argument("--configs", type=Path, metavar="FILE", help="op-config file to use")
    parser.add_argument("--only", nargs="+", choices=models.PARTS, help="these parts")
    parser.add_argument(
        "--peers", nargs="*", choices=rivals, default=rivals, help="only these beside ours, or none"
    )
    return parser


def main() -> int:
    args, failed = make_parser().parse_args(), False
    cases = [case for part in args.only or models.PARTS for case in models.cases_of(part)]
    with tempfile.TemporaryDirectory() as folder:
        configs, cores = args.configs or Path(folder, "configs.json"), len(os.sched_getaffinity(0))
        job = Job(cases, args.peers, configs, cores, dependent_only=True)
        run = Supervisor(job, ".blocks.running", PEER_SECONDS)
        try:
            for row in run.rows():
                notify(lines_of(row))
                failed |= any(map(is_ours, row["left_out"]))
                if args.json:
                    args.json.write_text(json.dumps(run.results, indent=1) + "\n")
        except (OSError, RuntimeError) as error:
            notify(f"model_blocks: {error}")
            failed = True
    if rows := run.results["rows"]:
        parts = run.results["device"], tables.blocks_table(rows), tables.mlp_table(rows)
        print(*filter(None, parts), sep="\n\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
