"""Every op's workload goes through the tuner on the GPU."""

import pytest

from paddle_tune import _core
from paddle_tune.store import log
from paddle_tune.store.cell import Cell
from paddle_tune.tuning import check_entries, tune

pytestmark = pytest.mark.skipif(_core.gpu_count() == 0, reason="needs a GPU")

OPS = [
    *(f"scaled_gemm_f8_i4_f16{variant}" for variant in ("", ".fast", ".g32", ".g128.zeros")),
    *("fp8_gemm", "fp8_grouped_contiguous.e8", "fp8_grouped_masked.e8"),
]


def test_no_config_fails_and_every_winner_is_right(tmp_path):
    n, k = 2112, 2736
    ops = [op for op in OPS if _core.why_unsupported(op, n, k, 0) is None]
    cells = [Cell(op, m, n, k) for op in ops for m in (4, 128, 1024)]
    summary = tune(cells, tmp_path / "f", devices=[0])
    records = log.Reader(log.path_for(tmp_path / "f"))
    assert [record for record in records if isinstance(record, log.Failure)] == []
    entries = [(winner.cell, winner.config) for winner in summary.results]
    assert check_entries(entries, 0) == [None] * len(cells)
