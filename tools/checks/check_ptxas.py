"""Fails if a build log, made with `ptxas -v`, shows local memory or a serialised wgmma.

An array that is indexed at run time lives in a stack frame, though ptxas counts no spill.
"""

import argparse
import re
import sys
from collections.abc import Iterable
from pathlib import Path

_FUNCTION = re.compile(r"Function properties for (\S+)")
_LOCAL_MEMORY = re.compile(r"(\d+) bytes (?:stack frame|spill stores|spill loads)")
_SERIALISED = re.compile(r"Potential Performance Loss.*")  # ptxas's C75xx notes


def scan(lines: Iterable[str]) -> tuple[int, list[str]]:
    """How many functions the log reports on, and what is wrong with them."""
    count, function, problems = 0, "an unnamed function", []
    for line in lines:
        if heading := _FUNCTION.search(line):
            count, function = count + 1, heading[1]
        elif any(int(size) > 0 for size in _LOCAL_MEMORY.findall(line)):
            problems.append(f"{function}: {line.strip()}")
        elif serialised := _SERIALISED.search(line):
            problems.append(serialised[0].strip())
    return count, problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="the build's output")
    log = parser.parse_args().log
    try:
        count, problems = scan(log.read_text(errors="replace").splitlines())
    except OSError as error:
        parser.exit(2, f"cannot read {log}: {error.strerror}\n")
    if count == 0:
        problems.append(f"{log} reports on no kernel; build with PADDLE_TUNE_PTXAS_VERBOSE=ON")
    print("\n".join(problems) or f"{count} functions: no local memory and no serialised wgmma")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
