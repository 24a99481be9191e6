import os
import re
import runpy
import subprocess
import sys

import pytest
from command_line import ROOT

pytest.importorskip("paddle")


def test_convert_model_prints_errors_that_fall_with_the_groupsize(capsys):
    runpy.run_path(str(ROOT / "examples" / "convert_model.py"), run_name="__main__")
    channel, g128, g32 = map(float, re.findall(r"error (\S+)", capsys.readouterr().out))
    assert 0 < g32 < g128 < channel < 0.15


def test_the_script_for_gpu_paddle_calls_every_op_rightly_on_the_cpu():
    script = [sys.executable, ROOT / "tools" / "try_gpu_paddle.py", "--device", "cpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(script, capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout.count("eagerly: ok")) == (0, 20), done.stdout + done.stderr
