"""The benchmark of tuned blocks at a small size, with the CPU in the GPU's place."""

import importlib
import re
import sys
from types import SimpleNamespace

import pytest
from command_line import ROOT

torch = pytest.importorskip("torch")

from benchmarks import cpu_for_gpu  # noqa: E402


def add_and_norm(update, residual, gain):
    total = update + residual
    return total, torch.nn.functional.rms_norm(total, total.shape[-1:], gain, 1e-5)


def top_k(logits, k):
    scores, ids = logits.float().topk(k)
    return ids.int(), scores.softmax(1)


@pytest.fixture
def tool(monkeypatch):
    """torch stands in for Triton's kernels."""
    glue = SimpleNamespace(EPSILON=1e-5, add_and_norm=add_and_norm, top_k=top_k)
    monkeypatch.setitem(sys.modules, "suite.blocks.glue", glue)
    monkeypatch.setitem(sys.modules, "suite.combine", SimpleNamespace(combine=None))
    monkeypatch.syspath_prepend(ROOT / "tools" / "benchmarks")
    module = importlib.import_module("tuned_blocks")
    with cpu_for_gpu.install(module.timing, monkeypatch.setattr):
        yield module


def test_a_block_is_tuned_searched_checked_and_timed(tool, monkeypatch, capsys):
    rank = tool.Rank(tool.Model("small", 2, 384, 128, 128, 128, 4, 2), tp=2)
    monkeypatch.setattr(tool, "RANKS", {"small": rank})
    for rounds in "SCREEN_ROUNDS", "FINAL_ROUNDS", "REPORT_ROUNDS":
        monkeypatch.setattr(tool, rounds, 1)
    assert tool.main(["--m", "1", "--search-seconds", "0"]) == 0
    out = capsys.readouterr().out
    assert "tuned a whole block at 2 batch sizes" in out
    assert re.search(r"M=1: untuned [\d.]+, alone [\d.]+, tuned [\d.]+, searched [\d.]+ us", out)
