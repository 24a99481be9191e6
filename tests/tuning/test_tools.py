"""The tools that kill tunes and measure growth, at their smallest."""

import subprocess
import sys

from command_line import ROOT


def lines_of(tool, *words):
    command = [sys.executable, ROOT / "tools" / tool, *words]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.splitlines()


def test_kills_at_random_moments_lose_no_saved_winner():
    assert lines_of("checks/kill_tunes.py", "--kills", "3")[0].startswith("3 kills")


def test_the_growth_tool_runs_its_jobs():
    lines = lines_of(
        "benchmarks/growth.py", "--sizes", "1", "--skip", "fit", "sweep", "resume-sweep"
    )
    assert lines[0].startswith("size 1: 148 entries")
    assert {"tune", "resume", "report", "tune-experts"} < {line.split()[0] for line in lines}
