"""Hands the core its learned models: the shipped ones, then the user's over them."""

import os
import threading

from paddle_tune import _core
from paddle_tune.errors import InputError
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

_applied_path: str | None = None
_from_environment: _Models = {}
_loaded: _Models = {}
_lock = threading.RLock()


def load_heuristic(path: StrPath) -> int:
    """Uses the models in a file that `heuristic fit` wrote, and returns their number.

    Each replaces any earlier model of its op variant and compute capability.
    """
    models = _read(os.fspath(path))
    with _lock:
        _loaded.update(models)
        _install()
    return len(models)


def refresh_heuristic() -> None:
    """Follows PADDLE_TUNE_HEURISTIC."""
    global _applied_path, _from_environment
    path = os.environ.get(VARIABLE, "")
    with _lock:
        if path == _applied_path:
            return
        try:
            _from_environment = _read(path) if path else {}
        except InputError as error:
            raise InputError(f"{VARIABLE}: {error}") from None
        _install()
        _applied_path = path


def forget() -> None:
    """Goes back to the shipped models."""
    global _applied_path
    with _lock:
        _applied_path = None
        _from_environment.clear()
        _loaded.clear()
        _install()


def _install() -> None:
    _core.set_models(_SHIPPED | _from_environment | _loaded)
