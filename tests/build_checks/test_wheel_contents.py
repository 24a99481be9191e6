"""The check of a wheel finds each way in which one can be wrong."""

import subprocess
import zipfile

import pytest
from command_line import ROOT

from tools.checks.installing import wheel_contents

CORE = "paddle_tune/libpaddle_tune_core.so"
METADATA = "paddle_tune-1.dist-info/METADATA"
LICENCE = "paddle_tune-1.dist-info/licenses/LICENSE"
BINDING = "paddle_tune/paddle_ops-3.3.1-cpu-76884955-0123abcd.so"
GOOD_METADATA = 'License-Expression: Apache-2.0\nRequires-Dist: paddlepaddle; extra == "paddle"\n'


def library(path, *link_arguments):
    compiler = ["c++", "-shared", "-xc++", "-", "-xnone", "-o", path, "-Wl,--no-as-needed"]
    subprocess.run([*compiler, *link_arguments], input=b"", check=True)
    return path.read_bytes()


@pytest.fixture
def problems(tmp_path):
    good = library(tmp_path / "good.so", "-Wl,-rpath,$ORIGIN")
    whole = dict.fromkeys([CORE, BINDING, "paddle_tune/_core.abi.so"], good)
    whole |= {"paddle_tune/py.typed": "", LICENCE: "", METADATA: GOOD_METADATA}

    def after(changes):
        with zipfile.ZipFile(tmp_path / "a.whl", "w") as wheel:
            for name, content in (whole | changes).items():
                if content is not None:
                    wheel.writestr(name, content)
        return list(wheel_contents.problems(tmp_path / "a.whl", {"paddle_tune/py.typed"}))

    return after


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"paddle_tune/py.typed": None}, "lacks paddle_tune/py.typed"),
        ({LICENCE: None}, "0 files like *.dist-info/licenses/LICENSE"),
        ({BINDING: None}, "0 files like paddle_tune/paddle_ops-"),
        ({"paddle_tune/removed.py": ""}, "stray file paddle_tune/removed.py"),
        ({METADATA: "Name: paddle_tune\n"}, "licence"),
        ({METADATA: GOOD_METADATA + "Requires-Dist: paddlepaddle>=3\n"}, "overwrite"),
    ],
)
def test_a_wrong_file_is_named(problems, changes, said):
    (problem,) = problems(changes)
    assert said in problem


def test_a_path_of_the_build_machine_is_named(problems, tmp_path):
    for argument, path in [("-Wl,-rpath,$ORIGIN:/build", "/build"), (tmp_path / "good.so",) * 2]:
        bad = library(tmp_path / "bad.so", argument)
        assert problems({CORE: bad}) == [f"{CORE} looks for libraries at {path}"]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_wheel_is_held_to_the_data_files_and_the_sources():
    names = wheel_contents.source_files(ROOT)
    for name in ("py.typed", "heuristic/hopper.json", "csrc/bindings/paddle_ops.cc"):
        assert f"paddle_tune/{name}" in names
    assert not [name for name in names if name.endswith((".so", ".pyc"))]
