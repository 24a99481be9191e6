import sys

import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def untuned_process(monkeypatch):
    """Each test starts with an empty table, and without the developer's own settings."""
    for name in ("FLAGS_fastdeploy_op_configs", "PADDLE_TUNE_STRICT", "PADDLE_TUNE_MISSES"):
        monkeypatch.setenv(name, "")  # Also undoes what a test writes straight to os.environ.
        monkeypatch.delenv(name)
    if runtime := sys.modules.get("paddle_tune.runtime"):
        runtime.reset()
