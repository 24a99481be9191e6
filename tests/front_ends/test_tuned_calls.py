"""Every front end has the same tune mode and strict mode, and reads the same file."""

import json
import os

import pytest
from frameworks import Paddle, Torch
from public_calls import CALLS

import paddle_tune

FILE = "fastdeploy_op_configs.json"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(front, call):
    assert call.is_right(front, call.function(front.ops, *front.tensors(*call.inputs)))


def hits_and_misses():
    return paddle_tune.stats()["hits"], paddle_tune.stats()["misses"]


@pytest.mark.parametrize("name", ["fp8int4_gemm", "fp8int4_rounded_gemm"])
def test_tune_mode_tunes_the_cell_that_missed(front, rng, monkeypatch, name):
    call = CALLS[name](rng, 1)
    run(front, call)
    assert (hits_and_misses(), os.listdir()) == ((0, 1), [])
    monkeypatch.setenv("FLAGS_fastdeploy_op_configs", "tune")
    run(front, call)
    with open(FILE) as file:
        assert list(json.load(file)) == paddle_tune.stats()["missed"]
    assert hits_and_misses() == (1, 1)


def test_strict_mode_and_a_missing_file(front, rng, monkeypatch):
    call = CALLS["fp8int4_gemm"](rng, 3)
    monkeypatch.setenv("PADDLE_TUNE_STRICT", "1")
    with pytest.raises(paddle_tune.UntunedError, match="3x32x256"):
        run(front, call)
    monkeypatch.setenv("FLAGS_fastdeploy_op_configs", "absent.json")
    with pytest.raises(ValueError, match="absent.json"):
        run(front, call)


def test_paddle_reads_what_a_compiled_torch_call_tuned(rng, monkeypatch):
    paddle, torch, call = Paddle(), Torch(), CALLS["moe"](rng, 1)
    compiled = torch.module.compile(call.function, fullgraph=True, backend="eager")
    monkeypatch.setenv("FLAGS_fastdeploy_op_configs", "tune")
    run(torch, call._replace(function=compiled))
    paddle_tune.runtime.reset()
    monkeypatch.setenv("FLAGS_fastdeploy_op_configs", FILE)
    run(paddle, call)
    assert hits_and_misses() == (2, 0)
