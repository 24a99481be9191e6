"""Sweeps that share their file, or run out of room for it."""

import os
import resource
import subprocess
import sys
import time

from command_line import ROOT

import paddle_tune
from paddle_tune.store import config_file, log

SWEEP = """
import sys, numpy, paddle_tune
results = paddle_tune.sweep(
    sys.argv[2], {"n": list(range(1, int(sys.argv[3]) + 1))}, {"a": [1]},
    lambda config, shape: lambda x: 2 * x,
    inputs=lambda shape: (numpy.ones(shape["n"]),), output=sys.argv[1], device="cpu",
)
print(sum(result.resumed for result in results))
"""


def start(path, kernel, shapes, **options):
    return subprocess.Popen(
        [sys.executable, "-B", "-c", SWEEP, path, kernel, str(shapes)],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def test_several_sweeps_lose_nothing_and_a_reader_sees_whole_files(tmp_path):
    path, kernels, sizes = tmp_path / "sweep.json", "abc", []
    sweeps = [start(path, kernel, 8) for kernel in kernels]
    while any(sweep.poll() is None for sweep in sweeps):
        sizes.append(len(config_file.read(path, missing_ok=True).sweep_rows))
        time.sleep(0.001)
    assert [sweep.communicate() for sweep in sweeps] == [("0\n", "")] * 3
    assert sizes == sorted(sizes)
    assert [len(paddle_tune.BestConfigs(kernel, path, "cpu")) for kernel in kernels] == [8] * 3


def test_a_full_disk_leaves_a_valid_file_and_a_rerun_does_the_rest(tmp_path):
    path = tmp_path / "sweep.json"
    limit = 2000, 2000
    full = start(path, "a", 12, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    assert log.path_for(path) in full.communicate(timeout=60)[1].splitlines()[-1]
    kept = len(paddle_tune.BestConfigs("a", path, "cpu"))
    assert 0 < kept < 12
    assert int(start(path, "a", 12).communicate(timeout=60)[0]) in (kept - 1, kept)
    assert len(paddle_tune.BestConfigs("a", path, "cpu")) == 12
