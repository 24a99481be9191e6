"""The cells to tune for a call whose keys the benchmark does not work out itself."""

import torch

from paddle_tune import _core
from paddle_tune.store.cell import Cell, parse_key

from .timing import Contender


def cells_missed_by(contender: Contender) -> list[Cell]:
    """While the table is empty, these are all the cells that its call looks up."""
    _core.reset_counters()
    contender.call(0)
    torch.cuda.synchronize()
    return [cell for key, _ in _core.missed_cells() if (cell := parse_key(key))]
