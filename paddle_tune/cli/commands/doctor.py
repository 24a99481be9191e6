"""Check the install, the devices and the environment variables.

Exits with 1 if something is broken. Having no GPU or no Paddle is not broken.
"""

import argparse
import json

from paddle_tune.printing import print_table
from paddle_tune.release.environment import examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a JSON object")


def run(args: argparse.Namespace) -> int:
    findings = list(examine())
    healthy = all(finding.status != "problem" for finding in findings)
    if args.json:
        print(json.dumps({"ok": healthy, "checks": [it._asdict() for it in findings]}, indent=2))
    else:
        print_table(("check", "status", "detail"), findings)
    return 0 if healthy else 1
