"""The tools that the manual names exist, and their released paths still run them."""

import re
import subprocess
import sys

import pytest
from command_line import ROOT

FORWARDED = ["check_install", "check_ptxas", "gpu_release", "growth", "kill_tunes", "sanitize"]


@pytest.mark.parametrize("name", [*FORWARDED, "search_quality"])
def test_a_released_path_runs_its_tool(name):
    command = [sys.executable, f"tools/{name}.py", "--no-such-flag", "--help"]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert shown.startswith(f"usage: {name}.py")


def test_the_manual_names_tools_that_exist():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    named = {path for page in pages for path in re.findall(r"tools/[\w/]+\.py", page.read_text())}
    assert named
    assert [path for path in named if not (ROOT / path).is_file()] == []
