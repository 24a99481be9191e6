"""Tunes the cases' cells, then checks and times each case."""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch

import paddle_tune
from paddle_tune import _core
from paddle_tune.store.cell import Cell
from paddle_tune.tuning import tune

from . import fp8_block, fp8int4, gather, sixteen_bit, timing
from .cases import Case
from .summary import Row

CONTENDERS = {
    "fp8int4": fp8int4,
    "fp8_block": fp8_block,
    "mixed_mm": sixteen_bit,
    "matmul": sixteen_bit,
    "gather_rows": gather,
}


def device_name() -> str:
    if _core.gpu_count() == 0:
        raise RuntimeError(f"it needs a GPU, and {_core.why_no_gpu()}")
    return _core.device_info(0)["name"]


def _cell_of(case: Case) -> Cell:
    return CONTENDERS[case.op].cell_of(case)


def _row_of(case: Case) -> Row:
    trial = CONTENDERS[case.op].Trial(case)
    cell = _cell_of(case)
    tuned = _core.table_config(*cell, 0)
    if tuned is None:
        raise RuntimeError(f"{cell.key} could not be tuned; its measurement log says why")
    contenders = {
        "paddle_tune": trial.ours(None),
        "paddle_tune_untuned": trial.ours(_core.heuristic(*cell, 0)),
        **trial.peers(),
    }
    for name, error in timing.wrong_ones(contenders, trial.out).items():
        if name.startswith("paddle_tune"):
            raise RuntimeError(f"{name} is wrong at {cell.key}: its error is {error:.1e}")
        print(f"leaving out {name} at {cell.key}: its error is {error:.1e}", file=sys.stderr)
        del contenders[name]
    return {**case._asdict(), "us": trial.time(contenders), "config": tuned}  # type: ignore[typeddict-item]


def rows(cases: list[Case], configs: Path) -> Iterator[Row]:
    tune(list(dict.fromkeys(map(_cell_of, cases))), configs, devices=[0])
    paddle_tune.load(configs)
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        yield from map(_row_of, cases)
