"""Fast GEMM kernels for serving quantised LLMs, and their tuner.

Everything is imported on first use, so importing the package loads no framework and no CUDA.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle_tune._core import ConfigWarning, UntunedError
    from paddle_tune.runtime import load, load_heuristic, stats
    from paddle_tune.sweeping.api import sweep
    from paddle_tune.sweeping.lookup import BestConfigs
    from paddle_tune.tuning.startup import ensure_tuned

__version__ = "0.3.0"
__all__ = [
    "BestConfigs",
    "ConfigWarning",
    "UntunedError",
    "ensure_tuned",
    "load",
    "load_heuristic",
    "stats",
    "sweep",
]

_HOMES = {
    "BestConfigs": "sweeping.lookup",
    "ConfigWarning": "_core",
    "UntunedError": "_core",
    "ensure_tuned": "tuning.startup",
    "load": "runtime",
    "load_heuristic": "runtime",
    "stats": "runtime",
    "sweep": "sweeping.api",
}
_SUBMODULES = ("fastdeploy", "nn", "ops", "torch")

if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.

    def __getattr__(name):
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# The core's listeners. The runtime is imported only when the core first has something to tell it.


def _on_setting(name: str, value: str) -> None:
    from paddle_tune.runtime import apply_setting

    apply_setting(name, value)


def _on_news() -> None:
    from paddle_tune.runtime import deliver_news

    deliver_news()


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
