"""Puts the drop-in functions into an installed FastDeploy."""

import importlib
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from paddle_tune.fastdeploy import drop_in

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


def install() -> list[str]:
    """Puts the drop-in functions into FastDeploy, and returns the dotted names that it set.

    Call it in every worker before weights are loaded: the GEMM reads only what our own quantiser
    packed. Modules of FastDeploy that have already imported an original get ours too.
    """
    gpu_ops = _import_if_present(_OPS_MODULE)
    if gpu_ops is None:
        raise ModuleNotFoundError(f"install() needs FastDeploy, but {_OPS_MODULE} is not there")
    deep_gemm = getattr(gpu_ops, "deep_gemm", None) or _import_if_present(
        f"{_OPS_MODULE}.deep_gemm"
    )
    homes: list[tuple[str, object, tuple[str, ...]]] = [(_OPS_MODULE, gpu_ops, _GEMM_NAMES)]
    if deep_gemm is not None:  # FastDeploy's builds for Ada have none.
        homes.append((f"{_OPS_MODULE}.deep_gemm", deep_gemm, _DEEP_GEMM_NAMES))

    changed = []
    originals = []
    for path, home, names in homes:
        for name in names:
            original, ours = getattr(home, name, None), getattr(drop_in, name)
            if original is not ours:
                setattr(home, name, ours)
                changed.append(f"{path}.{name}")
                if callable(original):
                    originals.append((original, ours))
    changed += _rebind_copies(originals)
    logging.getLogger("paddle_tune").info("installed into FastDeploy: %s", ", ".join(changed))
    return changed


def _import_if_present(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # It is there, and one of its own imports failed.
        return None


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
