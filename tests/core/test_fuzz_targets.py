"""The fuzzer's targets keep working, on their seeds and on what is left of them when cut."""

import json
import runpy

import pytest
from command_line import ROOT

from paddle_tune import _core
from paddle_tune.checkpoint.methods import METHODS

TARGETS = runpy.run_path(str(ROOT / "tools" / "checks" / "fuzz_targets.py"))["TARGETS"]
COUNTING = ["op_call", "int4_shard", "checkpoint", "shard_header", "shard_index"]
COUNTING += ["settings_file", "state_dict", "vllm_settings"]


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_finds_no_fault_in_its_seeds(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    read, seeds = TARGETS[name]
    assert seeds()
    for seed in seeds():
        for length in len(seed), len(seed) // 2, 0:
            read(seed[:length])  # Raises on a fault.


@pytest.mark.parametrize("name", [name for name in COUNTING if name in TARGETS])
def test_seeds_get_past_the_checks_to_the_code_behind_them(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    read, seeds = TARGETS[name]
    assert [seed for seed in seeds() if not read(seed)] == []


def test_every_op_has_a_seed():
    assert {json.loads(seed)["op"] for seed in TARGETS["op_call"].seeds()} == set(_core.OPS)


def test_every_method_of_quantisation_has_a_seed():
    seeds = [json.loads(it)["config"] for it in TARGETS["checkpoint"].seeds()]
    names = {it["quantization_config"].get("quant_method", "ernie") for it in seeds}
    assert {METHODS[name] for name in names} == set(METHODS.values())


@pytest.mark.parametrize(
    ("old", "new"), [("[0, 31]", "[0, 99]"), ("[1.0, ", f"[{10**400}, ")], ids=["column", "alpha"]
)
def test_a_state_dict_with_a_value_out_of_range_is_refused(old, new):
    pytest.importorskip("torch")
    read, seeds = TARGETS["state_dict"]
    changed = [it.replace(old.encode(), new.encode()) for it in seeds() if old.encode() in it]
    assert changed
    assert not any(map(read, changed))
