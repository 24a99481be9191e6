"""The workloads of 4-bit experts, MXFP4 and the offsets layout."""

import ctypes
import json

import numpy as np
import pytest
from command_line import run
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_tune
from paddle_tune import _core, runtime
from paddle_tune.heuristic import sampling
from paddle_tune.runtime.misses import MissList
from paddle_tune.store import config_file
from paddle_tune.store.cell import LADDER, Cell
from paddle_tune.tuning import describe, registry
from paddle_tune.tuning.arena import Arena
from paddle_tune.tuning.device_runner import DeviceRunner
from paddle_tune.tuning.search import MOST_CALLS
from paddle_tune.tuning.workloads.protocol import Operand
from paddle_tune.tuning.workloads.routing import Rows, routed_counts

STEMS = "fp8fp4", "fp8int4_grouped", "fp8_grouped_offsets"
NEW = [op for op in registry.variants() if op.name.startswith(STEMS)]
H100_L2_BYTES = 50 * 2**20


def name_of(op, experts):
    return op.name.replace(".e1", f".e{experts}")


def runner_of(cell, dtype="bfloat16"):
    arena = Arena(_core.CPU)
    return arena, DeviceRunner(arena, describe, cell, dtype)


@pytest.mark.parametrize("op", NEW, ids=lambda op: op.variant)
@pytest.mark.parametrize(("m", "experts", "dtype"), [(3, 70, "float16"), (48, 5, "bfloat16")])
def test_a_right_kernel_passes_and_every_routing_is_taken(op, m, experts, dtype):
    _, runner = runner_of(Cell(name_of(op, experts), m, 144, 224), dtype)
    assert runner.check(runner.heuristic), runner.faults
    assert runner.time([runner.heuristic], 1, MOST_CALLS), runner.faults


@pytest.mark.parametrize("op", NEW, ids=lambda op: op.variant)
def test_a_kernel_that_takes_one_weight_operand_from_elsewhere_fails(op):
    cell = Cell(name_of(op, 4), 32, 144, 224)
    for name in (name for name, it in describe(cell).operands().items() if it.is_weight):
        arena, runner = runner_of(cell)
        tensors = arena.tensors
        arena.tensors = lambda call, name=name, right=tensors: right(call) | {name: right(1)[name]}
        assert not runner.check(runner.heuristic), name
        assert "relative error" in runner.faults[runner.heuristic].message


@pytest.mark.parametrize("op", NEW[::3], ids=lambda op: op.variant)
@pytest.mark.parametrize(("m", "experts"), [(1, 130), (12, 3)])
def test_a_workloads_call_looks_its_own_cell_up(op, m, experts):
    cell = Cell(name_of(op, experts), m, 32, 64)
    arena, runner = runner_of(cell)
    arena.lay_out(runner.workload.operands())
    runtime.refresh()
    _core.set_table([(cell.key, _core.device_info(_core.CPU)["name"], runner.heuristic)])
    runner.workload.bind(arena.tensors(0), 0)(None)
    assert (paddle_tune.stats()["hits"], paddle_tune.stats()["misses"]) == (1, 0)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(LADDER), st.integers(1, 1024))
def test_routings_hold_every_row_and_passes_share_no_expert(m, experts):
    rows = _core.offsets_key_rows(m, experts)
    counts = routed_counts(rows, experts)
    assert (counts.sum(axis=2) == rows).all()
    assert counts.any(axis=1).sum(axis=0).max() == 1


def test_a_token_names_different_experts_and_many_rows_are_skewed_or_even():
    assert routed_counts(8, 128).max() == 1
    assert routed_counts(32, 128).max() <= 4
    peaks = routed_counts(128 * 512, 128)[0].max(axis=1) / 512
    assert peaks[0] > 2
    assert peaks.min() < 1.2


@pytest.mark.parametrize("op", ["fp8int4_grouped.g128", "fp8_grouped_offsets"])
@pytest.mark.parametrize("experts", [8, 16, 33, 128])
def test_timed_calls_find_no_experts_weights_in_the_cache(op, experts):
    """The arena takes its cache to be an H100's, scaled down as the weights are."""
    n, k, shrink = 64, 96, 256  # Of Qwen3-30B-A3B's down projection.
    arena = Arena(_core.CPU)
    arena._l2_bytes = H100_L2_BYTES // shrink
    for m in LADDER[:16]:
        operands = describe(Cell(f"{op}.e{experts}", m, n, k)).operands()
        name, weight = next(iter(operands.items()))
        arena.lay_out(operands)
        read, last_read = 0, {}
        for call in (call % arena.period for call in range(MOST_CALLS)):
            ends = arena.bench.read([arena.address("offsets", call)], 4 * experts)
            for expert in np.diff(np.frombuffer(ends, np.int32), prepend=0).nonzero()[0]:
                place = arena.address(name, call), expert
                assert read - last_read.get(place, -np.inf) > 2 * arena._l2_bytes, (m, call)
                last_read[place] = read
                read += weight.size // experts


def test_the_least_hint_is_also_timed_on_few_rows():
    def rows_of_each_routing(m):
        counts = Rows("masked", m, 256).routing["counts"]
        return {np.frombuffer(it, np.int32).sum() for it in (counts.contents, *counts.alternatives)}

    assert rows_of_each_routing(1) == {8, 32, 128}
    assert rows_of_each_routing(2) == {512}


def test_a_large_mask_is_at_most_twice_its_rows():
    operands = describe(Cell("fp8int4_grouped_masked.g32.e384", 1024, 512, 7168)).operands()
    assert 1.3 * 1024 < operands["x"].shape[1] <= 2 * 1024


def test_the_ladders_end_is_known_for_any_count_of_experts():
    assert registry.parse("fp8int4_grouped_masked.e100000000").last_rung == 1024


def test_stepped_bytes_take_each_value_and_no_other():
    arena = Arena(_core.CPU)
    arena.lay_out({"bytes": Operand("uint8", (999,), (80, 112, 8))})
    assert set(ctypes.string_at(arena.address("bytes"), 999)) == {80, 88, 96, 104, 112}


def test_misses_are_tuned_verified_and_reported(in_tmp_path, tmp_path):
    ops = "fp8int4_grouped.g32.e9", "fp8fp4", "fp8fp4_grouped_masked.e2", "fp8_grouped_offsets.e3"
    cells = [Cell(op, 4, 32, 64) for op in ops]
    MissList("misses").add([(cell.key, "A") for cell in cells])
    for command, count in ("fp8int4", 3), ("grouped", 4):
        assert run(command, "--from-misses", "misses", "--device", "cpu").status == 0
        held = {entry.cell for entry in config_file.read(config_file.DEFAULT_PATH).entries()}
        assert held == set(cells[:count])
    verdict = json.loads(run("verify", config_file.DEFAULT_PATH, "--device", "cpu", "--json").out)
    assert (verdict["ok"], verdict["devices"][0]["outputs_checked"]) == (True, 4)
    assert run("report", config_file.DEFAULT_PATH, "--output", "page.html").status == 0
    assert all(op in (tmp_path / "page.html").read_text() for op in ops)


def test_the_heuristic_samples_experts_that_fit_in_memory():
    variants = ["fp8int4_grouped.g32", "fp8fp4_grouped_masked", "fp8_grouped_offsets"]
    cells = sampling.sample_cells(variants, 30, 1, 0, sampling.Limits(1e12, 1e9))
    assert len({registry.parse(cell.op).experts for cell in cells}) > 3
    assert max(sum(it.size for it in describe(cell).operands().values()) for cell in cells) < 8e9


def test_the_heuristic_samples_only_shapes_that_the_op_takes():
    cells = sampling.sample_cells(["fp8fp4"], 200, 1, 0, sampling.Limits(1e12, 1e9))
    assert {cell.k % 32 for cell in cells} == {0}


def test_the_heuristic_is_fitted_to_the_new_ops(in_tmp_path):
    pytest.importorskip("sklearn")
    ops = ["fp8fp4", "fp8int4_grouped.g128"]
    flags = "--shapes", 2, "--cells-per-shape", 1, "--max-flops", 1e6, "--device", "cpu"
    assert run("heuristic", "collect", "--op", *ops, *flags).status == 0
    status, out, err = run("heuristic", "fit", "--trees", 1, "--json")
    assert (status, sorted(row["op"] for row in json.loads(out))) == (0, ops), err
