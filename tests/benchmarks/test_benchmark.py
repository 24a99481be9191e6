"""The parts of the benchmarks that need no GPU."""

import argparse
import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from command_line import ROOT

from tools.benchmarks.suite import cases, selection, summary
from tools.benchmarks.suite.cases import Case
from tools.benchmarks.suite.supervisor import Job, Supervisor


def chosen(*words):
    parser = argparse.ArgumentParser()
    selection.add_arguments(parser)
    return selection.chosen_cases(parser.parse_args(words))


def benchmark(*words):
    command = [sys.executable, ROOT / "tools" / "benchmark.py", *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


@pytest.fixture
def supervised(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)

    def rows(*peers, module="stand_in"):
        todo = [Case("fp8int4", "g128", m, n, 1) for n in (1, 2, 3) for m in (1, 4)]
        run = Supervisor(Job(todo, list(peers), Path(), 1), module, 2)
        return [(row["n"], row["us"]) for row in run.rows()]

    return rows


@pytest.mark.parametrize("peer", ["dies", "raises", "hangs"])
def test_a_failing_peer_loses_only_the_weights_that_it_failed_on(supervised, peer):
    expected = [(n, ["good"] if n == 2 else ["good", peer]) for n in (1, 1, 2, 2, 3, 3)]
    assert supervised("good", peer) == expected


def test_a_crash_that_no_peer_caused_ends_the_run(supervised):
    with pytest.raises(RuntimeError, match="the process died at fp8int4 g128 1x1x2x1"):
        supervised("good", "our_fault")


def test_a_runner_that_cannot_be_imported_ends_the_run_with_the_reason(supervised):
    with pytest.raises(RuntimeError, match=r"No module named 'tools.benchmarks.suite.absent'"):
        supervised("good", module=".absent")


def test_every_cell_has_one_row():
    keys = [case[:6] for case in chosen()]
    assert len(set(keys)) == len(keys)
    assert len(chosen("--op", "fp8int4_grouped", "--variant", "g128")) == 40
    assert len(chosen("--variant", "channel_between", "g128_between")) == 72
    ops = ["gemm_16bit", "grouped_16bit", "moe_16bit", "mlp"]
    assert [len(chosen("--op", op, "--no-second-set")) for op in ops] == [316, 240, 40, 20]


def test_filters_combine():
    found = chosen("--op", "moe", "--model", "deepseek_ep8", "--regime", "decode")
    assert {case[2:6] for case in found} == {(m, 2048, 7168, 32) for m in (8, 128, 1024)}


def test_another_models_sizes_replace_every_other_cell():
    found = chosen("--moe-sizes", "60", "4", "2048", "1408")
    assert {(case.n, case.k) for case in found} == {(2816, 2048), (2048, 1408), (1408, 2048)}
    assert {(case.groups, case.top_k) for case in found} == {(60, 4)}


def test_other_shapes_and_sizes_replace_the_usual_ones():
    found = chosen("--shapes", "512x256", "--other-m", "3", "700", "--variant", "nvfp4")
    assert [case[:7] for case in found] == [
        ("gemm_16bit", "nvfp4", m, 512, 256, 1, regime)
        for m, regime in [(3, "decode"), (700, "mid")]
    ]


def test_skewing_changes_only_the_routing_of_cells_with_experts():
    even, skewed = chosen("--op", "moe", "mlp"), chosen("--op", "moe", "mlp", "--skewed")
    for before, after in zip(even, skewed, strict=True):
        assert after.has("skewed") == (after.op == "moe")
        assert (after.format, after.is_block_scaled) == (before.format, before.is_block_scaled)
    assert (
        len(chosen("--op", "fp8int4_grouped", "--skewed", "--variant", "g128", "g128_skewed")) == 40
    )


def test_a_seed_draws_the_between_sizes():
    def sizes(seed):
        return {case.m for case in chosen("--variant", "g128_between", "--seed", seed)}

    assert sizes("0") == sizes("0") != sizes("1")
    assert len(sizes("0")) == len(cases.BETWEEN_SIZES)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--op moe --variant dense", "no cell passes"),
        ("--moe-sizes 4 8 128 128", "TOP_K at most EXPERTS"),
        ("--moe-sizes 8 2 100 128", "in 128s"),
        ("--shapes 100x256", "multiples of 16"),
        ("--other-m 0", "must be positive"),
    ],
)
def test_bad_filters_are_refused(words, message):
    finished = benchmark(*words.split())
    assert finished.returncode == 2
    assert message in finished.stderr


def row(op, variant, m, **us):
    return Case(op, variant, m, 4096, 4096, regime=cases.regime_of(m))._asdict() | {"us": us}


def test_files_are_summarised_together_and_a_later_row_wins(tmp_path):
    files = [tmp_path / "first.json", tmp_path / "second.json"]
    for file, times in zip(files, [{1: 1, 4: 9}, {4: 4}], strict=True):
        rows = [row("gemm_16bit", "nvfp4", m, paddle_tune=1, humming=us) for m, us in times.items()]
        file.write_text(json.dumps({"device": "card", "rows": rows}))
    assert "| nvfp4 | Humming | 2.000 (1.00) |" in benchmark("--summarise", *files).stdout
    files[1].write_text(json.dumps({"device": "other", "rows": []}))
    assert "several cards" in benchmark("--summarise", *files).stderr


def test_a_mean_says_when_a_peer_lacks_cells_and_keeps_ops_apart():
    rows = [row("fp8int4", "g128", 1, paddle_tune=1, humming=3)]
    rows += [row("fp8int4", "g128", 4, paddle_tune=1), row("moe", "g128", 1, humming=1)]
    rows += [row("fp8int4_grouped", "g128", 1, paddle_tune=1, humming=5)]
    shown = summary.tables({"device": "card", "rows": rows})
    assert "| g128 | Humming | 3.000 (3.00), 1 of 2 cells |" in shown
    assert "| g128 | Humming | 5.000 (5.00) |" in shown


def test_the_summary_has_the_between_cells_and_the_costs_with_their_worst_cells():
    times = {"int4_g128": [10, 10], "int4_g128_zeros": [10, 12.1], "int4_g128_between": [5, 5]}
    rows = [
        row("gemm_16bit", variant, m, paddle_tune=us, humming=20, paddle_tune_portable=40)
        for variant in times
        for m, us in zip((1, 4), times[variant], strict=True)
    ]
    rows += [row("mlp", "fp8", 1, paddle_tune=11, paddle_tune_gemms=10)]
    shown = summary.tables({"device": "card", "rows": rows})
    assert "| gemm_16bit | beside | decode | between |" in shown
    assert "| int4_g128 | Humming | 2.000 (2.00) | 4.000 (4.00) |" in shown
    assert "| int4_g128 | Humming, with our portable kernel | 0.500 (0.50) |" in shown
    assert "| int4_g128_zeros | time over no zero points | 1.100 (1.21) |" in shown
    assert "| fp8 | time over its GEMMs | 1.100 (1.10) |" in shown


@pytest.fixture
def compare_builds(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools" / "benchmarks")
    return import_module("compare_builds")


@pytest.mark.parametrize(
    ("ratios", "passes"), [([1.03, 0.98], True), ([1.012, 1.012], False), ([1.05, 0.9], False)]
)
def test_a_comparison_fails_on_a_slower_regime_or_cell(compare_builds, ratios, passes):
    case = Case("fp8int4", "g128", 1, 16, 16, regime="decode")
    results = [compare_builds.Result(case, "config", 1.0, ratio) for ratio in ratios]
    assert compare_builds.report(results)[1] == passes


def test_a_doubtful_cell_gets_the_median_of_new_processes(compare_builds, monkeypatch):
    lucky, slow, steady = (Case("fp8int4", "g128", m, 16, 16) for m in (1, 2, 3))
    ratios = {lucky: [0.95, 1.06, 1.05], slow: [1.07, 1.0, 1.01], steady: [1.01]}

    def trials_of(chosen, _):
        return [compare_builds.Result(case, "", 1.0, ratios[case].pop(0)) for case in chosen]

    monkeypatch.setattr(compare_builds, "in_new_processes", trials_of)
    compare_builds.run(list(ratios), argparse.Namespace(json=None, budget=60), trials := {})
    assert [compare_builds.pooled(each).ratio for each in trials.values()] == [1.05, 1.01, 1.01]


def test_a_comparison_resolves_one_percent_under_drift_and_outliers(compare_builds):
    clock = iter(np.geomspace(100, 130, 2 * compare_builds.ROUNDS))
    hiccups = iter([1, 1, 1, 3, *[1] * 2 * compare_builds.ROUNDS])

    class Side:
        def __init__(self, factor):
            self.ask = lambda *_: None
            self.answer = lambda: None
            self.call = lambda _: factor * next(clock) * next(hiccups)

    pairs = compare_builds.paired_replays([Side(1), Side(1.01)], 1)
    assert compare_builds.ratio_of(pairs) == pytest.approx(1.01, abs=1e-3)
