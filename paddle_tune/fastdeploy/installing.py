"""Puts the drop-in functions, and our w4afp8 methods, into an installed FastDeploy."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from paddle_tune import runtime
from paddle_tune.fastdeploy import drop_in
from paddle_tune.fastdeploy.dense import DenseMethod
from paddle_tune.fastdeploy.experts import ExpertMethod
from paddle_tune.fastdeploy.interface import (
    DENSE_METHOD,
    EXPERT_METHOD,
    import_if_present,
    recognise,
)
from paddle_tune.printing import counted, notice
from paddle_tune.runtime.state import CONFIGS_VARIABLE

_GEMM_NAMES = (
    "scaled_gemm_f8_i4_f16",
    "scaled_gemm_f8_i4_f16_weight_quantize",
    "tune_scaled_gemm_f8_i4_f16",
)
_DEEP_GEMM_NAMES = (
    "fp8_gemm_nt",
    "gemm_fp8_fp8_bf16_nt",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
)
_OPS_MODULE = "fastdeploy.model_executor.ops.gpu"


def start_in_server() -> None:
    """What the plugin does. A bad setting or file fails here, and not at the first request."""
    is_tuning = runtime.refresh()
    for name in install(methods=True):
        notice(f"paddle_tune: replaced {name}")
    entries = counted(runtime.stats()["entries"], "entry", "entries")
    if is_tuning:
        notice(f"paddle_tune: {entries} in {runtime.TUNE_FILE}; the rest are tuned at first use")
    elif path := os.environ.get(CONFIGS_VARIABLE):
        notice(f"paddle_tune: {entries} in {path}")
    else:
        notice(f"paddle_tune: {CONFIGS_VARIABLE} is not set, so the heuristic picks the configs")


def install(*, methods: bool = False) -> list[str]:
    """Puts the drop-in functions into FastDeploy, and returns the dotted names that it set.

    Call it in every worker before weights are loaded: the GEMM reads only what our own quantiser
    packed. Modules of FastDeploy that have already imported an original get ours too.
    `methods` also replaces its w4afp8 methods for experts and linear layers. If they are not as
    we know them, it raises a RuntimeError and sets nothing.
    """
    gpu_ops = import_if_present(_OPS_MODULE)
    if gpu_ops is None:
        raise ModuleNotFoundError(f"install() needs FastDeploy, but {_OPS_MODULE} is not there")
    deep_gemm = getattr(gpu_ops, "deep_gemm", None) or import_if_present(f"{_OPS_MODULE}.deep_gemm")
    homes: list[tuple[str, object, dict[str, Any]]] = [(_OPS_MODULE, gpu_ops, _ours(_GEMM_NAMES))]
    if deep_gemm is not None:  # FastDeploy's builds for Ada have none.
        homes.append((f"{_OPS_MODULE}.deep_gemm", deep_gemm, _ours(_DEEP_GEMM_NAMES)))
    if methods:
        homes += _our_methods()

    changed = []
    originals = []
    for path, home, replacements in homes:
        for name, ours in replacements.items():
            original = getattr(home, name, None)
            if original is not ours:
                setattr(home, name, ours)
                changed.append(f"{path}.{name}")
                if callable(original):
                    originals.append((original, ours))
    changed += _rebind_copies(originals)
    logging.getLogger("paddle_tune").info("installed into FastDeploy: %s", ", ".join(changed))
    return changed


def _ours(names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(drop_in, name) for name in names}


def _our_methods() -> list[tuple[str, object, dict[str, Any]]]:
    interface = recognise()
    homes: list[tuple[str, object, dict[str, Any]]] = []
    for module, name, ours in (
        (interface.expert_module, EXPERT_METHOD, ExpertMethod),
        (interface.dense_module, DENSE_METHOD, DenseMethod),
    ):
        theirs = getattr(module, name)
        if not issubclass(theirs, ours):
            method = type(name, (ours, theirs), {"fastdeploy": interface, "__module__": __name__})
            homes.append((module.__name__, module, {name: method}))
    return homes


def _rebind_copies(originals: list[tuple[object, Callable[..., Any]]]) -> list[str]:
    """Follows `from ... import name as alias` in FastDeploy's modules, by the object's identity."""
    replacements = {id(original): ours for original, ours in originals}
    changed = []
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] != "fastdeploy":
            continue
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if id(value) in replacements:
                setattr(module, name, replacements[id(value)])
                changed.append(f"{path}.{name}")
    return changed
