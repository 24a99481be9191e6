"""What a serving process keeps: the loaded entries, its settings, and how its calls fared."""

from paddle_tune.runtime.heuristics import load_heuristic
from paddle_tune.runtime.state import (
    TUNE_FILE,
    Stats,
    add_entry,
    apply_setting,
    deliver_news,
    load,
    refresh,
    reset,
    stats,
)

__all__ = [
    "TUNE_FILE",
    "Stats",
    "add_entry",
    "apply_setting",
    "deliver_news",
    "load",
    "load_heuristic",
    "refresh",
    "reset",
    "stats",
]
