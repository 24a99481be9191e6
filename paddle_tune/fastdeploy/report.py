"""Says on stderr, while FastDeploy builds a model, which of its layers run on our kernels."""

import sys
from functools import cache, wraps
from typing import Any

from paddle_tune.fastdeploy import drop_in
from paddle_tune.printing import in_any_block, notice

# FastDeploy's methods that stay, and call DeepGEMM's functions.
_DEEP_GEMM_CALLERS = ("BlockWiseFP8LinearMethod", "DeepGemmFusedMoeMethod")


def serving(layer: Any, arithmetic: str) -> None:
    _say_once(f"serves {_kind(layer)}: {arithmetic}")


def leaving(layer: Any, reason: str) -> None:
    _say_once(f"nothing replaced in {_kind(layer)}: {reason}")


def running_mlp(layer: Any, why_apart: str | None) -> None:
    """Of the MLP that holds this layer."""
    how = f"separate layers: {why_apart}" if why_apart else "one op"
    _say_once(f"runs {_kind(layer).rpartition('.')[0]} as {how}")


def watch(layer_class: type[Any], has_deep_gemm: bool) -> None:
    """Reports on each layer whose method is not ours. Ours report for themselves."""
    build = layer_class.__init__
    if getattr(build, "is_watched", False):
        return
    _say_once.cache_clear()

    @wraps(build)
    def build_and_report(layer: Any, *arguments: Any, **keywords: Any) -> None:
        build(layer, *arguments, **keywords)
        method = layer.quant_method
        if has_deep_gemm and _calls_our_deep_gemm(type(method)):
            serving(layer, "block-scaled fp8, in DeepGEMM's place")
        elif not hasattr(method, "fastdeploy"):
            leaving(layer, f"FastDeploy's {type(method).__name__} runs it")

    build_and_report.is_watched = True  # type: ignore[attr-defined]
    layer_class.__init__ = build_and_report


def _calls_our_deep_gemm(method: type) -> bool:
    """On Blackwell, FastDeploy binds a DeepGEMM from another package, which we do not touch."""
    if method.__name__ not in _DEEP_GEMM_CALLERS:
        return False
    module = sys.modules[method.__module__]
    return all(
        getattr(home, name, getattr(drop_in, name)) is getattr(drop_in, name)
        for home in (module, getattr(module, "deep_gemm", None))
        for name in drop_in.DEEP_GEMM_NAMES
    )


def _kind(layer: Any) -> str:
    return in_any_block(getattr(layer, "prefix", "")) or "the routed experts"


@cache
def _say_once(line: str) -> None:
    notice(f"paddle_tune: {line}")
