import json

import pytest
from command_line import SAMPLE, refusal, run, write_json

from paddle_tune.store import config_file, log

KEY = "scaled_gemm_f8_i4_f16-16x4096x4096"
SAMPLE_CONFIG = "kernel=wgmma tile_n=128 split_k=4"


@pytest.fixture
def other(tmp_path):
    """Against the sample: one entry changed, and one for a new card."""
    lines = "paddle_tune/1 device=CARD_A kernel=other\npaddle_tune/1 device=CARD_C kernel=c\n"
    return write_json(tmp_path / "other.json", {KEY: lines})


@pytest.fixture
def output(tmp_path):
    return tmp_path / "merged.json"


@pytest.mark.parametrize(("policy", "config"), [("last", "kernel=other"), ("first", SAMPLE_CONFIG)])
def test_merge_keeps_every_device_and_foreign_line(other, output, policy, config):
    status, _, err = run("merge", SAMPLE, other, "--output", output, "--on-conflict", policy)
    assert (status, err.count("conflict")) == (0, 1)
    expected = json.loads(SAMPLE.read_text())
    expected[KEY] = expected[KEY].replace(SAMPLE_CONFIG, config)
    expected[KEY] += "paddle_tune/1 device=CARD_C kernel=c\n"
    assert json.loads(output.read_text()) == expected


def test_merge_can_refuse_conflicts(other, output):
    status, _, err = run("merge", SAMPLE, other, "--output", output, "--on-conflict", "error")
    assert (status, KEY in err, output.exists()) == (1, True, False)


def test_merging_again_changes_neither_file_nor_log(output):
    for sources in ([SAMPLE], [SAMPLE, output, SAMPLE]):
        assert run("merge", *sources, "--output", output).status == 0
        assert output.read_text() == SAMPLE.read_text()
        reader = log.Reader(log.path_for(output))
        assert list(reader) == list(log.Reader(log.path_for(SAMPLE)))
        assert list(reader.devices) == ["CARD_A"]


def test_merge_keeps_what_the_output_held(other):
    assert run("merge", SAMPLE, "--output", other).status == 0
    assert set(config_file.read(other).configs) == {"CARD_A", "CARD_B", "CARD_C"}


def test_another_programs_lines_are_taken_as_a_block(other, output):
    write_json(other, {KEY: "Tactic\n\tstages: 2\npaddle_tune/2 later\n"})
    assert "other programs" in run("merge", SAMPLE, other, "--output", output).err
    value = json.loads(output.read_text())[KEY]
    assert value.startswith("Tactic\n\tstages: 2\npaddle_tune/2 later\npaddle_tune/1 device=CARD_A")


def test_a_damaged_file_stops_every_command_and_survives(other, output):
    other.write_text("{\n,")
    for words in (
        ["merge", SAMPLE, other, "--output", output],
        ["merge", SAMPLE, "--output", other],
        ["diff", SAMPLE, other],
        ["report", other, "--output", output],
        ["verify", other],
    ):
        assert "other.json, line 2" in refusal(*words)
    assert (other.read_text(), output.exists()) == ("{\n,", False)


def test_diff_lists_each_kind_of_change(other):
    status, out, _ = run("diff", SAMPLE, other, "--json")
    changes = {it["device"]: it for it in json.loads(out)["changes"] if it["key"] == KEY}
    assert status == 0
    assert {device: it["change"] for device, it in changes.items()} == {
        "CARD_A": "changed",
        "CARD_B": "removed",
        "CARD_C": "added",
        "other programs": "removed",
    }
    changed = changes["CARD_A"]
    assert (changed["old"], changed["new"]) == (SAMPLE_CONFIG, "kernel=other")
    assert (changed["old_us"], changed["new_us"]) == (10, None)
    assert run("diff", SAMPLE, other).out.endswith("1 added, 5 removed, 1 changed, 0 the same\n")


def test_diff_fails_only_on_request(other):
    assert run("diff", SAMPLE, other, "--exit-code").status == 1
    assert run("diff", SAMPLE, SAMPLE, "--exit-code")[:2] == (0, "no differences (6 the same)\n")
