"""The parts of the benchmarks that need no GPU."""

import argparse
import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import reference
from command_line import ROOT
from expert_calls import on_host

from paddle_tune import _core
from tools.benchmarks.suite import cases, selection, summary
from tools.benchmarks.suite.blocks import models, tables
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


def test_a_peer_that_dies_while_compiling_is_left_out(supervised):
    assert [names for _, names in supervised("dies_compiling", "good")] == [["good"]] * 6


def test_a_crash_that_no_peer_caused_ends_the_run(supervised):
    with pytest.raises(RuntimeError, match="the process died at fp8int4 g128 1x1x2x1"):
        supervised("good", "our_fault")


def test_a_runner_that_cannot_be_imported_ends_the_run_with_the_reason(supervised):
    with pytest.raises(RuntimeError, match=r"No module named 'tools.benchmarks.suite.absent'"):
        supervised("good", module=".absent")


def test_every_cell_has_one_row():
    keys = [case[:6] for case in cases.all_cases()]
    assert len(set(keys)) == len(keys)
    assert len(chosen("--op", "fp8int4_grouped", "--variant", "g128")) == 40
    assert len(chosen("--variant", "channel_between", "g128_between")) == 72


def test_filters_combine():
    found = chosen("--op", "moe", "--model", "deepseek_ep8", "--regime", "decode")
    assert {case[2:6] for case in found} == {(m, 2048, 7168, 32) for m in (8, 128, 1024)}


def test_another_models_sizes_replace_every_other_cell():
    found = chosen("--moe-sizes", "60", "4", "2048", "1408")
    assert {(case.n, case.k) for case in found} == {(2816, 2048), (2048, 1408), (1408, 2048)}
    assert {(case.groups, case.top_k) for case in found} == {(60, 4)}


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
    ],
)
def test_bad_filters_are_refused(words, message):
    finished = benchmark(*words.split())
    assert finished.returncode == 2
    assert message in finished.stderr


def test_rows_of_the_first_release_are_summarised(tmp_path):
    row = {"op": "fp8int4", "variant": "g128", "n": 4096, "k": 4096, "groups": 1, "config": ""}
    rows = [row | {"m": m, "us": {"paddle_tune": 1, "cublaslt_fp8": m}} for m in (1, 4)]
    (tmp_path / "rows.json").write_text(json.dumps({"device": "card", "rows": rows}))
    shown = benchmark("--summarise", tmp_path / "rows.json").stdout
    assert "| groupsize 128, over cuBLASLt fp8 | 2.000 (1.00) |" in shown


def test_a_mean_says_when_a_peer_lacks_cells_and_keeps_ops_apart():
    def row(op, m, **us):
        return Case(op, "g128", m, 4096, 4096, regime="decode")._asdict() | {"us": us}

    rows = [row("fp8int4", 1, paddle_tune=1, humming=3), row("fp8int4", 4, paddle_tune=1)]
    rows += [row("fp8int4_grouped", 1, paddle_tune=1, humming=5), row("moe", 1, humming=1)]
    shown = summary.tables({"device": "card", "rows": rows})
    assert "| g128, decode | 3.000 (3.00), 1 of 2 cells |" in shown
    assert "| g128, decode | 5.000 (5.00) |" in shown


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
    compare_builds.run(list(ratios), None, trials := {})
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


@pytest.mark.parametrize("groupsize", [-1, 32])
def test_the_benchmark_decodes_packed_weights_as_the_core_does(groupsize):
    torch = pytest.importorskip("torch")
    from tools.benchmarks.suite.int4_weights import Int4Weights

    torch.manual_seed(0)
    q = torch.randint(-8, 8, (2, 64, 48), dtype=torch.int8)  # [E, K, N]
    packed, scale = torch.empty(2, 24, 64, dtype=torch.int8), torch.rand(2, 2, 48).half()
    for expert in range(2):
        _core.pack_int4(q[expert], packed[expert])
    scale = scale if groupsize > 0 else scale[:, :1]
    weights, channels = Int4Weights(packed, scale, groupsize), torch.tensor([0, 17, 47])
    assert torch.equal(weights.codes(), q.mT)
    expected = q[1] * scale[1].double().repeat_interleave(64 // scale.shape[1], 0)
    assert torch.equal(weights.values(1, channels), expected.T[channels])


def test_the_benchmark_makes_mxfp4_weights_as_the_core_packs_them(monkeypatch):
    torch = pytest.importorskip("torch")
    from tools.benchmarks.suite import int4_weights, mxfp4_weights, timing

    monkeypatch.setattr(timing, "cold_bytes", lambda: 1)
    codes, exponents = reference.random_mxfp4(np.random.default_rng(0), 2, 48, 128)
    exponents[..., 0] = mxfp4_weights.EXPONENTS[-1]
    packed = on_host("pack_mxfp4", codes, exponents, False)
    weights = mxfp4_weights.Mxfp4Weights(torch.from_numpy(packed[0]), torch.from_numpy(exponents))
    assert all(map(np.array_equal, weights.copies[0], packed))
    assert int4_weights.two_to_a_byte(weights.codes()).numpy().tobytes() == codes.tobytes()
    expected = reference.mxfp4_values(codes, exponents)[1, [0, 17, 47]]
    assert np.array_equal(weights.values(1, torch.tensor([0, 17, 47])), expected)


def test_the_benchmark_checks_against_the_weights_that_the_core_rounds_to(rng):
    torch = pytest.importorskip("torch")
    from tools.benchmarks.suite.int4_weights import rounded_values

    q = reference.random_int4(rng, 400, 48)
    scale = reference.random_group_scales(rng, 400, 48, "float16")
    w = on_host("round_int4", reference.pack_int4(q), scale)
    exact = torch.from_numpy(q * reference.per_weight(scale, 400, 128)).T
    assert np.array_equal(rounded_values(exact).T, reference.unpack_rounded(*w))


def test_rounded_rows_are_set_against_both_accumulations():
    us = {"paddle_tune": 2, "cublaslt_fp8": 3, "cublaslt_fp8_fast": 1}
    rows = [case._asdict() | {"us": us} for case in chosen("--variant", "g128_rounded")]
    assert len(rows) == 40
    shown = summary.tables({"device": "card", "rows": rows})
    assert "| rounded groupsize 128, over cuBLASLt fp8 | 1.500 (1.50) |" in shown
    assert "| rounded groupsize 128, over its fast accumulation | 0.500 (0.50) |" in shown
    assert "| g128_rounded, prefill | 1.500 (1.50) | 0.500 (0.50) |" in shown


def test_the_blocks_tables_give_times_a_block_and_say_what_is_missing():
    (step, *_), (small, large, *_) = map(list, map(models.cases_of, ["llama_8b", "mlp"]))
    rows = [step._asdict() | {"us": {"paddle_tune": 200, "cublas_bf16": 500}}]
    us = {"paddle_tune_gemms": 10, "paddle_tune": 11}
    rows += [small._asdict() | {"us": us | {"paddle_tune": 13, "paddle_tune_from_fp8": 12}}]
    rows += [large._asdict() | {"us": us}]
    assert "| Llama-3.1-8B | 1 | 50.0 |  |  | 125.0 (2.50) | 1.60 |" in tables.blocks_table(rows)
    assert "| 1.200 (1.30) | 1.200 (1.20), 1 of 2 rows |" in tables.mlp_table(rows)
