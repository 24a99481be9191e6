import sys

import numpy as np
import pytest

pytest.register_assert_rewrite("expert_checks", "moe_checks")

SETTINGS = (
    "FLAGS_fastdeploy_op_configs",
    "PADDLE_TUNE_HEURISTIC",
    "PADDLE_TUNE_MISSES",
    "PADDLE_TUNE_STRICT",
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def untuned_process(monkeypatch):
    """Each test starts with an empty table, and without the developer's own settings."""
    for name in SETTINGS:
        monkeypatch.setenv(name, "")  # Also undoes what a test writes straight to os.environ.
        monkeypatch.delenv(name)
    if runtime := sys.modules.get("paddle_tune.runtime"):
        runtime.reset()
