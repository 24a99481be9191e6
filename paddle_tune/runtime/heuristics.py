"""Hands the core its learned models: the shipped ones, then the user's over them."""

import os

from paddle_tune import _core
from paddle_tune.runtime.lock import LOCK
from paddle_tune.store import heuristic_file
from paddle_tune.store.files import StrPath

VARIABLE = "PADDLE_TUNE_HEURISTIC"

_Models = dict[tuple[str, int], _core.Model]


def _read(path: StrPath) -> _Models:
    return {
        (model.variant, model.compute_capability): compiled
        for model, compiled in heuristic_file.read_compiled(path)
    }


# Read on import, so that no call waits for them. They are for GPUs, so a CPU-only build is spared.
_HAS_SHIPPED = _core.build_info()["cuda"] and os.path.exists(heuristic_file.SHIPPED)
_SHIPPED = _read(heuristic_file.SHIPPED) if _HAS_SHIPPED else {}

_from_environment: _Models = {}
_loaded: _Models = {}


def load_heuristic(path: StrPath) -> int:
    """Uses the models in a file that `heuristic fit` wrote, and returns their number.

    Each replaces any earlier model of its op variant and compute capability.
    """
    models = _read(os.fspath(path))
    with LOCK:
        _loaded.update(models)
        _install()
    return len(models)


def follow_variable(path: str) -> None:
    global _from_environment
    with LOCK:
        _from_environment = _read(path) if path else {}
        _install()


def forget() -> None:
    """Goes back to the shipped models."""
    with LOCK:
        _loaded.clear()
        follow_variable("")


def _install() -> None:
    _core.set_models(_SHIPPED | _from_environment | _loaded)
