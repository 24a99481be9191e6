"""A file that holds only sweeps is not an empty one."""

from command_line import ROOT, run

from paddle_tune.store import config_file

SWEEPS = ROOT / "tests" / "samples" / "sweep_v1.json"


def test_report_merge_and_verify_count_sweeps(tmp_path):
    rows = config_file.read(SWEEPS).sweep_rows
    assert "no entry" not in run("report", SWEEPS, "--csv", tmp_path / "t.csv").err
    assert f": {len(rows)} entr" in run("merge", SWEEPS, "--output", tmp_path / "f").out
    assert run("verify", SWEEPS, "--device", rows[0][1]).status == 0
    assert run("verify", SWEEPS, "--device", "OTHER").status == 1
