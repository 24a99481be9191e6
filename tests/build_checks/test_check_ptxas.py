import subprocess
import sys

import pytest
from command_line import ROOT

KERNEL = """\
ptxas info    : Compiling entry function '_Z4gemmv' for 'sm_90a'
ptxas info    : Function properties for _Z4gemmv
    {stack} bytes stack frame, {stores} bytes spill stores, {loads} bytes spill loads
ptxas info    : Used 168 registers, used 1 barriers
"""
CLEAN = KERNEL.format(stack=0, stores=0, loads=0)
SERIALISED = (
    "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are "
    "serialized due to function call in the function '_Z4slowv'\n"
)


def check(path):
    command = [sys.executable, ROOT / "tools" / "checks" / "check_ptxas.py", path]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("log", "status", "said"),
    [
        (CLEAN * 2, 0, "2 functions"),
        (CLEAN + KERNEL.format(stack=8, stores=20, loads=0), 1, "_Z4gemmv: 8 bytes stack"),
        (KERNEL.format(stack=8, stores=0, loads=100) + CLEAN, 1, "100 bytes spill loads"),
        (CLEAN + KERNEL.format(stack=512, stores=0, loads=0), 1, "512 bytes stack frame"),
        (SERIALISED + CLEAN, 1, "_Z4slowv"),
        ("ninja: no work to do.\n", 1, "no kernel"),
    ],
    ids=["clean", "stores", "loads", "stack frame", "serialised", "nothing compiled"],
)
def test_verdict(tmp_path, log, status, said):
    (tmp_path / "log").write_text(log)
    result = check(tmp_path / "log")
    assert result.returncode == status
    assert said in result.stdout


def test_missing_log_is_one_line(tmp_path):
    result = check(tmp_path / "absent")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
