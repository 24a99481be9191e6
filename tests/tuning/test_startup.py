import filelock
import pytest
from command_line import TINY_MODEL, write_json

import paddle_tune
from paddle_tune import _core, runtime
from paddle_tune.store import config_file
from paddle_tune.tuning import tune_cell


@pytest.fixture
def model(tmp_path, in_tmp_path):
    yield write_json(tmp_path / "config.json", TINY_MODEL)
    runtime.reset()


def test_only_what_is_missing_is_tuned(model):
    first = paddle_tune.ensure_tuned(model, device="cpu", m=[1], groupsize=32)
    second = paddle_tune.ensure_tuned(model, device="cpu", m=[1, 5], groupsize=32)
    assert (len(first.results), second.already_tuned) == (4, 4)
    assert [winner.cell.m for winner in second.results] == [8] * 4
    for winner in second.results:
        assert _core.table_config(*winner.cell, _core.CPU) == winner.config


def test_a_rank_does_not_wait_past_its_budget(model, tmp_path):
    name = _core.device_info(_core.CPU)["name"]
    with filelock.FileLock(tmp_path / f"{config_file.DEFAULT_PATH}.{name}.lock"):
        summary = paddle_tune.ensure_tuned(model, device="cpu", m=[1], budget=0.1)
    assert (summary.results, summary.unfinished) == ([], 4)


@pytest.mark.parametrize(
    "options", [{"budget": -1}, {"m": [0]}, {"op": "int8"}, {"device": "tpu"}, {"groupsize": 7}]
)
def test_a_bad_argument_is_named(model, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        paddle_tune.ensure_tuned(model, **options)


def test_tune_mode_warns_once_of_a_cell_that_it_cannot_tune(tmp_path, recwarn):
    for _ in range(2):
        tune_cell("scaled_gemm_f8_i4_f16", 1, 2**24, 2**24, _core.CPU, tmp_path / "f")
    assert ["GiB" in str(warning.message) for warning in recwarn] == [True]
