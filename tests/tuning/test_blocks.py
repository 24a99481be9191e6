"""The stage that chooses a model's configs by the time of a whole block."""

import ctypes
import json
import random
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
from command_line import ROOT, TINY_MODEL, run, write_json

import paddle_tune
from paddle_tune import _core
from paddle_tune.models import load_model
from paddle_tune.store import config_file, log, ranges
from paddle_tune.store.results import read_results
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning import local_worker, plan, registry, worker_main
from paddle_tune.tuning.arena import Arena
from paddle_tune.tuning.blocks.search import Pair, rivals_of, search_block, unfusing_suffixes
from paddle_tune.tuning.blocks.timer import BlockTimer
from paddle_tune.tuning.job import Machine, Outcome, WorkerLostError
from paddle_tune.tuning.search import Fault, Findings
from paddle_tune.tuning.serving import Serving, Weights, plan_serving
from paddle_tune.tuning.session import Session, local_workers

FILE, LOG = "configs.json", "configs.json.log.jsonl"
DENSE = TINY_MODEL | {"hidden_size": 128, "intermediate_size": 256}
MOE = DENSE | {"num_experts": 4, "moe_intermediate_size": 128, "num_experts_per_tok": 2}
SLOW, FAST = (f"kernel=cpu tile_m=32 tile_n={n} tile_k=512 vector_bits=128" for n in (32, 256))
GATE_UP = TuningKey("int4_16bit.g128", 2, 512, 128)

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def planned(fields=DENSE, server="vllm", **flags):
    model = load_model(write_json(Path("config.json"), fields))
    return plan_serving(model, Serving(server=server, **flags))


def sizes(block):
    return [[(it.n, it.k) for it in step] for step in block.steps]


def entries():
    return {it.key: it.config for it in config_file.read(FILE).entries()}


def config_at(key, m):
    return ranges.ranges_of(entries()[key], m, m)[0].config


class Worker:
    """Runs blocks in this process. Each key's winner alone is SLOW."""

    def __init__(self, failure=None):
        self.machine, self.arena = Machine.here(_core.CPU), Arena(_core.CPU)
        self.tokens, self.failure = [], failure

    def run(self, job):
        outcome = Outcome(job.key, self.machine)
        if not job.block:
            outcome.findings = Findings(SLOW, screen={SLOW: [1.0]}, winner=SLOW)
            return outcome
        self.tokens.append(job.block.batch.tokens)
        if isinstance(self.failure, Exception):
            raise self.failure
        if self.failure:
            return Outcome(job.key, self.machine, failure=self.failure)
        return worker_main._run(job, self.arena, outcome, SimpleNamespace(send=lambda beat: None))

    def close(self):
        pass


def tune(served, buckets, *workers, force=False, **options):
    session = Session(workers or [Worker()], notify=lambda message: None, **options)
    return session.tune(plan.keys_of(served.shapes, buckets), FILE, force=force, block=served.block)


@pytest.fixture
def fast_wins(monkeypatch):
    """In a block, and only there, FAST halves a GEMM's time."""

    def timed(self, choices, rounds, afresh=False):
        return {it: [sum(1.0 if c == FAST else 2.0 for c in it)] * rounds for it in choices}

    monkeypatch.setattr(BlockTimer, "time", timed)
    monkeypatch.setattr("paddle_tune.tuning.blocks.worker.rivals_of", lambda *_: [FAST])


def test_a_block_has_the_calls_of_a_rank_in_order():
    block = planned(MOE | {"shared_expert_intermediate_size": 512}, tp=2).block
    attention = [[(128, 128)], [(128, 64)]]
    assert sizes(block) == [*attention, [(512, 128), (128, 256)], [(128, 128), (128, 64)]]
    assert block.steps[-1][0].op == "int4_16bit_grouped.g128.e4"
    ungated = planned(DENSE | {"hidden_act": "relu", "intermediate_size": 512}).block
    assert sizes(ungated)[2:] == [[(512, 128)], [(128, 512)]]
    fused, apart = (planned(DENSE, None, quantization=it) for it in ("wint8", "block_wise_fp8"))
    assert sizes(fused.block)[2:] == [[(512, 128), (128, 256)]]
    assert sizes(apart.block)[2:] == [[(512, 128)], [(128, 256)]]
    assert len(planned(MOE, None, quantization="wint8", ep=2).block.steps) == 2


def test_each_graph_size_decides_an_m_of_its_own():
    vllm = planned(MOE | {"num_experts": 128, "num_experts_per_tok": 5})
    assert vllm.block.sizes == (1, 2, 4, *range(8, 257, 8), *range(272, 513, 16))
    batches = list(vllm.block.batches(plan.keys_of(vllm.shapes)))
    for shape in vllm.shapes:
        spans = [it.spans[shape] for it in batches]
        rows = 2.5 if "grouped" in shape.op else 1
        assert [it.m for it in spans] == [-(-rows * size // 1) for size in vllm.block.sizes]
        assert all(_core.bucket(it.first_m) == _core.bucket(it.m) == it.key.m for it in spans)
        assert all(low.m < high.first_m for low, high in pairwise(spans))
    assert planned(server=None, quantization="wint4").block.sizes[17:21] == (120, 128, 144, 160)
    assert planned(server=None).block.sizes[-1] == 128


class Simulated:
    """Three GEMMs. The second gains 4% of the block if the first leaves room for it."""

    replay_us = 100.0

    def __init__(self, seed, gain=4.0):
        self.chance, self.gain = random.Random(seed), gain

    def us(self, choice):
        early = self.gain * (choice[0] == "roomy")
        return 100 + 3 * choice.count("poor") - early - 2 * choice[0].endswith(" apart=1")

    def time(self, choices, rounds, afresh=False):
        clocks = [self.chance.lognormvariate(0, 0.02) for _ in range(rounds)]
        return {
            it: [self.us(it) * clock * self.chance.lognormvariate(0, 0.003) for clock in clocks]
            for it in choices
        }

    def allows(self, place, config):
        return "refused" not in config

    def search(self, start, untuned, suffixes=()):
        rivals = dict.fromkeys(range(3), ("poor", "a", "refused", "b", "c", "roomy"))
        return search_block(self, start, untuned, rivals, [Pair(0, 1, suffixes)], 500_000)


@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_what_only_a_block_shows_and_never_loses_to_untuned(seed):
    found = Simulated(seed).search(("a", "poor", "a"), ("b", "b", "b"))
    assert Simulated(seed).us(found.choice) == 96
    assert found.untuned_us / found.us == pytest.approx(100 / 96, rel=0.01)
    level = Simulated(seed, gain=0)
    assert level.us(level.search(("poor",) * 3, ("b",) * 3).choice) == 100


def test_a_fusion_is_switched_off_where_that_is_accepted_and_faster():
    given = ("a",) * 3, ("a",) * 3, ("refused=1", "apart=1")
    assert Simulated(0, gain=0).search(*given).choice[0].endswith(" apart=1")
    assert Simulated(0).search(*given).choice[0] == "roomy"


@pytest.mark.parametrize(
    ("packing", "dtype", "activates"),
    [
        ("int4_16bit", "bfloat16", True),
        ("int4_16bit", "float16", False),
        ("int4_fp8", "bfloat16", False),
        ("fp8_block", "bfloat16", True),
        ("fp8_block", "float16", True),
    ],
)
def test_only_the_fusions_that_a_gemm_can_have_are_switched_off(packing, dtype, activates):
    dense, experts = (
        unfusing_suffixes(TuningKey(_core.gemm_op(packing, 128, False, *it), 1, 256, 128), dtype)
        for it in (("dense", 1), ("offsets", 4))
    )
    assert dense == ["activates_apart=1"] * activates
    assert experts == ["scatters=1", *dense]


@pytest.mark.skipif(not _core.build_info()["cuda"], reason="needs the GPU kernels' configs")
def test_the_winners_tile_is_tried_first_with_each_amount_of_room():
    reader = log.Reader(ROOT / "tests" / "samples" / "exhaustive_h200.log.jsonl")
    list(reader)
    card, key = reader.devices["NVIDIA_H200"], TuningKey("int4_16bit.g128", 1, 7168, 5120)
    tile = "kernel=wgmma tile_n=128 tile_m=8 groups_n=2 split_k=3"
    ranked = list(dict(_core.ranking(*key, card)))
    rivals = rivals_of(key, card, [f"{tile} resident=2", "kernel=nonesuch"], ranked)
    assert rivals[:2] == [f"{tile} resident=2", tile]  # Three of these CTAs do not fit.
    assert sorted(rivals) == sorted({tile, *ranked})


@pytest.mark.parametrize(
    ("weights", "dtype"),
    [
        (Weights("int4", 32, True), "float16"),
        (Weights("int4", input_format="fp8"), "bfloat16"),
        (Weights("nvfp4"), "bfloat16"),
        (Weights("fp8_block"), "float16"),
    ],
)
def test_a_block_runs_each_step_with_the_chosen_configs(weights, dtype):
    fields = MOE | {"shared_expert_intermediate_size": 256}
    served = planned(fields, ep=2, weights=weights, input_format=weights.input_format)
    batch = next(it for it in served.block.batches(plan.keys_of(served.shapes)) if it.tokens == 4)
    timer = BlockTimer(Arena(_core.CPU), batch, dtype, {})
    slow, fast = ((it,) * len(batch.spans) for it in (SLOW, FAST))
    assert timer.warm_up(slow) == list(served.block.steps)
    assert [len(it) for it in timer.time([slow, fast], 2).values()] == [2, 2]
    assert {_core.table_config(*it.key, _core.CPU) for it in batch.spans.values()} == {SLOW}
    assert all(0 < abs(it).max() < 6e4 for it in timer._outputs(fast))
    assert timer.disagreeing(fast, slow) == []


def test_a_blocks_picks_are_saved_for_its_m_alone_and_only_once(fast_wins):
    served = planned(server=None, quantization="wint8")
    assert tune(served, [160]).blocks == 2  # FastDeploy captures 144 and 160.
    key = TuningKey(served.block.steps[0][0].op, 160, 256, 128)
    assert entries()[key] == f"m<=136 {SLOW}; m<=144 {FAST}; m<=152 {SLOW}; {FAST}"
    (measured,) = (it.measured for it in read_results(FILE).results if it.key == key)
    assert (measured.ms_in_blocks, measured.config) == ([144, 160], FAST)
    assert (measured.block_untuned_us, measured.block_us) == (8, 4)
    assert tune(served, [160]).blocks == 0
    assert tune(planned(server="vllm", weights=Weights("int8")), [160], again := Worker()).blocks
    assert again.tokens == [136, 152]
    assert entries()[key] == FAST
    assert tune(served, [160], force=True).blocks == 2


def test_the_printed_gain_is_not_that_of_another_model_in_the_file(fast_wins, monkeypatch):
    tune(planned(), [2])
    monkeypatch.setattr("paddle_tune.tuning.blocks.worker.rivals_of", lambda *_: [])
    assert tune(planned(DENSE | {"intermediate_size": 384}), [2]).blocks == 1  # Same attention.
    planned()
    printed = run("tune", ".", "--for", "vllm", "--m", "2", "--device", "cpu", "--output", FILE).out
    assert "at 1 batch size: 2.00x" in printed


def test_a_rank_may_hold_fewer_experts_than_a_token_chooses():
    summary = tune(planned(MOE, experts=1), [1, 2])
    assert (summary.blocks, summary.failed_blocks) == (2, 0)


def test_a_block_that_was_logged_but_not_saved_is_chosen_again(fast_wins):
    served = planned()
    tune(served, [2], Worker(Fault("memory", "full")))
    before = Path(FILE).read_bytes()
    tune(served, [2])
    Path(FILE).write_bytes(before)
    assert tune(served, [2]).blocks == 1
    assert set(entries().values()) == {FAST}


def test_a_file_without_its_log_is_left_alone():
    tune(served := planned(), [2], Worker(Fault("memory", "full")))
    Path(LOG).unlink()
    assert (tune(served, [2]).blocks, Path(LOG).exists()) == (0, False)


@pytest.mark.parametrize(
    ("failure", "tried"), [(Fault("fault", "died"), 3), (WorkerLostError("gone"), 1)]
)
def test_failing_blocks_leave_the_winners_and_are_soon_given_up(failure, tried):
    summary = tune(planned(), [1, 2, 4, 8, 16], worker := Worker(failure))
    assert (len(worker.tokens), summary.failed_blocks + summary.unfinished_blocks) == (tried, 5)
    assert (summary.failed, len(entries()), set(entries().values())) == ([], 20, {SLOW})


def test_no_block_starts_after_the_deadline():
    tune(served := planned(), [1, 2], Worker(Fault("memory", "full")))
    summary = tune(served, [1, 2], worker := Worker(), deadline=time.monotonic())
    assert (worker.tokens, summary.unfinished_blocks, summary.already_tuned) == ([], 2, 8)


def test_a_config_that_is_wrong_only_when_fused_is_logged_and_not_saved(fast_wins, monkeypatch):
    served, mlp = planned(), _core.quantized_mlp
    qkv, _, gate_up, _ = (TuningKey(it.op, 2, it.n, it.k) for s in served.block.steps for it in s)

    def faulty(**arguments):
        mlp(**arguments)
        if _core.table_config(*gate_up, _core.CPU) == FAST:
            ctypes.memset(arguments["out"].pointer, 0, 64)

    monkeypatch.setattr(_core, "quantized_mlp", faulty)
    assert tune(served, [2]).failed_configs
    assert (config_at(qkv, 2), config_at(gate_up, 2) == FAST) == (FAST, False)
    assert (gate_up, FAST, "wrong") in [
        (it.key, it.config, it.kind) for it in read_results(FILE).failures
    ]


def test_after_a_crash_each_new_config_is_named_before_it_runs():
    served, names = planned(), []
    (batch,) = served.block.batches(plan.keys_of(served.shapes, [1]))
    timer = BlockTimer(Arena(_core.CPU), batch, "bfloat16", {}, names.append, one_at_a_time=True)
    timer.warm_up(start := (SLOW,) * 4)
    assert set(names) == {None}
    trial, key = (SLOW, FAST, SLOW, SLOW), list(batch.spans.values())[1].key
    assert len(timer.time([start, trial], 1)[trial]) == 1
    assert names[-1] == f"{key.text} {FAST}"


def test_workers_share_the_blocks_whatever_the_servers_settings(monkeypatch):
    monkeypatch.setenv("PADDLE_TUNE_MISSES", "misses")
    with local_workers([_core.CPU] * 2) as workers:
        summary = tune(planned(), [32], *workers)
    assert (summary.blocks, summary.failed_blocks, Path("misses").exists()) == (2, 0, False)
    assert {it.measured.in_blocks for it in read_results(FILE).results} == {"24 32"}
    verdict = run("verify", FILE, "--device", "cpu", "--no-run", "--json")
    assert json.loads(verdict.out)["ok"]


def test_ensure_tuned_does_the_blocks_that_are_left():
    tune(planned(), [2], Worker(Fault("memory", "full")))
    options = {"server": "vllm", "device": "cpu", "m": [2], "output": FILE}
    summaries = [paddle_tune.ensure_tuned(".", **options) for _ in range(2)]
    assert [(it.blocks, it.already_tuned) for it in summaries] == [(1, 4), (0, 4)]


def test_the_sample_of_a_log_with_blocks_is_read():
    reader = log.Reader(ROOT / "tests" / "samples" / "blocks_v1.log.jsonl")
    alone, in_block = reader
    assert (alone.ms_in_blocks, in_block.ms_in_blocks, in_block.tokens) == ([], [24], 24)
    assert 0 < in_block.block_us <= in_block.block_untuned_us


def break_mlp(monkeypatch, is_broken, how="os.kill(os.getpid(), 9)"):
    """In new worker processes. `is_broken` is an expression of gate_up's `config` at M = 2."""
    prelude = f"""
import os, sys
sys.path[:] = sys.argv[4:]
from paddle_tune import _core
mlp = _core.quantized_mlp
def broken(**arguments):
    config = _core.table_config(*{tuple(GATE_UP)}, _core.CPU)
    if config and ({is_broken}):
        {how}
    mlp(**arguments)
_core.quantized_mlp = broken
"""
    monkeypatch.setattr(local_worker, "_PROGRAM", prelude + local_worker._PROGRAM)


def tune_command(*flags):
    return run("tune", ".", "--for", "vllm", "--device", "cpu", "--output", FILE, *flags)


@pytest.mark.parametrize("how", ["os.kill(os.getpid(), 9)", "raise ValueError('refused')"])
def test_a_stored_config_that_fails_only_when_fused_is_replaced_at_every_m(how, monkeypatch):
    tune(planned(), [2, 3], Worker(Fault("memory", "full")))
    break_mlp(monkeypatch, f"config == {SLOW!r}", how)
    status, out, err = tune_command("--m", 2)
    assert (status, "export" in out) == (0, True), err
    assert f"x512x128 with {SLOW}: " in err
    at_3 = {key: config for key, config in entries().items() if key.m == 3}
    assert SLOW not in at_3.pop(GATE_UP._replace(m=3)) + entries()[GATE_UP]
    assert list(at_3.values()) == [SLOW] * 3


def test_a_stored_config_that_crashes_is_replaced_even_if_it_is_the_heuristics(monkeypatch):
    tune(planned(), [2], Worker(Fault("memory", "full")))
    untuned = registry.describe(GATE_UP, "bfloat16").heuristic(_core.CPU)
    (winner,) = (it.measured for it in read_results(FILE).results if it.key == GATE_UP)
    log.append(LOG, [replace(winner, config=untuned)])
    config_file.Writer(FILE).save([config_file.Entry(GATE_UP, winner.device, untuned)])
    break_mlp(monkeypatch, f"config == {untuned!r}")
    status, _, err = tune_command("--m", 2)
    assert (status, "whole block at 1 batch size" in err) == (0, True), err
    assert entries()[GATE_UP] != untuned


def test_a_block_that_crashes_with_every_config_fails_the_command(monkeypatch):
    tune(planned(), [2], Worker(Fault("memory", "full")))
    monkeypatch.setattr("paddle_tune.tuning.session._MOST_PASSES", 1)
    break_mlp(monkeypatch, "True")
    status, out, err = tune_command("--m", 2)
    assert (status, out, GATE_UP in entries()) == (1, "", False)
    assert f"last for {GATE_UP.text}" in err and f"do not serve with {FILE}" in err


def test_a_crash_with_no_suspect_fails_the_command_and_is_not_loaded(monkeypatch):
    tune(planned(), [2], Worker(Fault("memory", "full")))
    monkeypatch.setattr(local_worker.LocalWorker, "_attempt", lambda *_: (Fault("hang", "?"), None))
    status, out, err = tune_command("--m", 2)
    assert (status, out, GATE_UP.text in err) == (1, "", True)
    assert paddle_tune.ensure_tuned(".", server="vllm", device="cpu", m=[2], output=FILE).crashes
    assert not _core.table_config(*GATE_UP, _core.CPU)


def test_layers_that_the_fused_op_refuses_keep_their_entries(monkeypatch):
    def refuse(**_):
        raise ValueError("these layers do not fit together")

    monkeypatch.setattr(_core, "quantized_mlp", refuse)
    summary = tune(planned(), [2])
    assert (summary.failed_blocks, summary.crashes, set(entries().values())) == (1, [], {SLOW})


def test_a_failure_that_was_only_logged_is_acted_on_with_no_time_left():
    tune(planned(), [2])
    machine, config = Machine.here(_core.CPU), entries()[GATE_UP]
    config_file.Writer(FILE).save([config_file.Entry(GATE_UP, "NVIDIA_H200", "kernel=wgmma")])
    source = {"device": machine.name, "driver": "", "kernel_version": machine.kernel_version}
    failure = log.Failure(key=GATE_UP, config=config, kind="hang", message="in a block, ", **source)
    log.append(LOG, [failure])
    assert "would tune 1 key and" in tune_command("--m", 2, "--dry-run").err
    options = {"server": "vllm", "device": "cpu", "m": [2], "output": FILE}
    assert paddle_tune.ensure_tuned(".", budget=0, **options).unfinished == 1
    assert not _core.table_config(*GATE_UP, _core.CPU)
    assert config_file.read(FILE).configs["NVIDIA_H200"] == {GATE_UP: "kernel=wgmma"}


def test_a_dry_run_counts_the_blocks_that_a_run_then_times():
    def plan_of(*flags):
        return tune_command("--dry-run", "--m", 2, 32, *flags).err.splitlines()[-1]

    served, text = planned(), "would tune {} keys and a whole block at {}; nothing was written"
    assert plan_of() == plan_of("--ray", "local") == text.format(8, "3 batch sizes")
    tune(served, [2])
    assert plan_of() == text.format(4, "2 batch sizes")
    tune(served, [32], Worker(Fault("memory", "full")))
    assert plan_of() == text.format(0, "2 batch sizes")
    assert tune(served, [2, 32]).blocks == 2
    assert plan_of() == "would tune 0 keys; nothing was written"
    assert plan_of("--force") == text.format(8, "3 batch sizes")
