"""Show the entries that two op-config files differ in.

Times come from the files' measurement logs, where there are any.
"""

import argparse
import json
from collections import Counter

from paddle_tune.printing import print_table
from paddle_tune.store.diff import diff_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="an op-config file")
    parser.add_argument("new", metavar="NEW", help="a later one")
    parser.add_argument("--json", action="store_true", help="print a JSON object")
    parser.add_argument("--exit-code", action="store_true", help="exit with 1 if they differ")


def run(args: argparse.Namespace) -> int:
    changes, unchanged = diff_files(args.old, args.new)
    if args.json:
        rows = [change._asdict() for change in changes]
        print(json.dumps({"changes": rows, "unchanged": unchanged}, indent=2))
    elif changes:
        print_table(
            ("change", "key", "device", "old", "new", "old us", "new us"),
            ([_text(value) for value in change] for change in changes),
        )
        counts = Counter(change.change for change in changes)
        totals = ", ".join(f"{counts[kind]} {kind}" for kind in ("added", "removed", "changed"))
        print(f"\n{totals}, {unchanged} the same")
    else:
        print(f"no differences ({unchanged} the same)")
    return int(args.exit_code and bool(changes))


def _text(value: str | float | None) -> str:
    return f"{value:.2f}" if isinstance(value, float) else value or "-"
