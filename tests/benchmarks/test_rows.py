"""Every kind of row, tuned, checked and timed at a small size, with the CPU in the GPU's place."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from paddle_tune import _core
from tools.benchmarks.suite import cases
from tools.benchmarks.suite.supervisor import Job

pytest.importorskip("torch")

from benchmarks import cpu_for_gpu

from tools.benchmarks.suite import compiling, running, timing, trial, weights

OUR_PEERS = ["untuned", "best", "fp8", "gemms", "float16"]


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch):
    with cpu_for_gpu.install(timing, monkeypatch.setattr):
        yield
    _core.set_table([])


def small_cases():
    """One of each op and variant. Nine experts are more than the distinct matrices."""
    every = [*cases.dense_cases([(32, 256)], [3], [5])]
    every += cases.expert_cases({"small": cases.MoeModel(9, 2, 128, 128)}, [5])
    for case in cases.other_cases():
        every.append(case._replace(m=4, n=128, k=128, groups=min(case.groups, 2)))
    return list({case[:2]: case for case in every}.values())


def test_every_kind_of_row_is_right_and_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "in_background", lambda _: nullcontext(list))
    peers = ["cublas", "cublas_bf16", "memcpy", *(f"paddle_tune_{it}" for it in OUR_PEERS)]
    job, sent = Job(small_cases(), peers, tmp_path / "configs.json"), []
    running.Runner(job, SimpleNamespace(send=sent.append)).run()
    rows = {(row["op"], row["variant"]): row for kind, row in sent if kind == "row"}
    assert len(rows) == len(job.cases)
    assert {name: row["left_out"] for name, row in rows.items() if row["left_out"]} == {}
    assert all(row["us"]["paddle_tune"] > 0 and row["config"] for row in rows.values())
    assert {"cublas", "paddle_tune_best"} < rows["gemm_16bit", "int4_g128_between"]["us"].keys()
    of_a_layer = {"paddle_tune", "paddle_tune_gemms", "paddle_tune_untuned"}
    assert rows["mlp", "fp8"]["us"].keys() == of_a_layer
    assert rows["mlp", "16bit"]["us"].keys() == {*of_a_layer, "paddle_tune_float16"}


@pytest.mark.parametrize("op", ["gemm_16bit", "grouped_16bit", "moe_16bit", "fp8int4", "mlp"])
def test_a_product_of_other_weights_fails_its_check(op, monkeypatch):
    values = weights.Weights.values
    monkeypatch.setattr(weights.Weights, "values", lambda *given: values(*given).roll(1, 1))
    case = next(case for case in small_cases() if case.op == op)
    with pytest.raises(ValueError, match="over the bound"):
        timing.checked_error(trial.trial_of(case).ours(None))
