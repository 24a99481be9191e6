import json
import sys

import pytest
from command_line import SAMPLE, run

import paddle_tune
from paddle_tune.release import environment


@pytest.fixture
def doctor(monkeypatch):
    def doctor(probe="print('CPU')", **variables):
        monkeypatch.setattr(environment, "_PADDLE_PROBE", probe)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        status, out, _ = run("doctor", "--json")
        checks = json.loads(out)["checks"]
        problems = {it["check"]: it["detail"] for it in checks if it["status"] == "problem"}
        assert status == bool(problems)
        return problems

    return doctor


def test_this_install_is_healthy():
    status, out, _ = run("doctor")
    assert status == 0, out
    assert "kernel version" in out


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("FLAGS_fastdeploy_op_configs", "absent.json", "cannot read"),
        ("FLAGS_fastdeploy_op_configs", SAMPLE, "only for CARD_A, CARD_B"),
        ("PADDLE_TUNE_MISSES", "absent/misses", "no folder"),
        ("PADDLE_TUNE_HEURISTIC", "absent.json", "cannot read"),
        ("PADDLE_TUNE_STRICT", "maybe", "use 1 or 0"),
    ],
)
def test_a_bad_variable_is_a_problem(doctor, name, value, cause):
    assert cause in doctor(**{name: value})[name]


def test_ops_that_do_not_load_are_a_problem(doctor):
    if environment.importlib.util.find_spec("paddle") is None:
        pytest.skip("needs Paddle")
    assert "run build" in doctor("raise ImportError('run build')")["Paddle"]


def test_a_core_that_does_not_load_is_a_problem(doctor, monkeypatch):
    monkeypatch.delattr(paddle_tune, "_core", raising=False)
    monkeypatch.setitem(sys.modules, "paddle_tune._core", None)
    assert list(doctor()) == ["core"]
