"""Every tuning command refuses a bad shape before it tunes or writes anything."""

import pytest
from command_line import TINY_MODEL, refusal, run, write_json

QUANTISED = ["fp8int4", "grouped --layout dense", "pretune --weights int8"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", QUANTISED)
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--n 4096 6144 --k 4096 4096 4096", "2 values and --k has 3"),
        ("--n 0 --k 16", "'0'"),
        ("--n 1e12 --k 16", "1e12"),
        ("--n 4096 --k 1368", "1368"),
        ("--model nonesuch", "unknown model 'nonesuch'"),
    ],
)
def test_bad_flags(tmp_path, command, flags, cause):
    assert cause in refusal(*command.split(), *flags.split(), "--device", "cpu")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", QUANTISED)
def test_a_models_unsupported_layer_is_named_with_a_tp_that_works(tmp_path, command):
    model = write_json(tmp_path / "config.json", TINY_MODEL | {"intermediate_size": 2736})
    status, out, err = run(*command.split(), "--model", model, "--tp", 2, "--m", 1, "--dry-run")
    assert "K=1368 (layer down_proj, tp=2) is not a multiple of 16; tp=1 gives 2736" in err
    assert (status, "1368" in out, "2736" in out) == (0, False, True)
