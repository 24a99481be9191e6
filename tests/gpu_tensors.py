"""Moves NumPy operands to the GPU and back. Importing this skips a test file without a GPU."""

import itertools

import numpy as np
import pytest

from paddle_tune import _core

if _core.gpu_count() == 0:
    pytest.skip("needs a GPU", allow_module_level=True)
torch = pytest.importorskip("torch")

needs_hopper = pytest.mark.skipif(
    _core.device_info(0)["compute_capability"] != 90, reason="needs Hopper"
)
GUARD = 256


def gpu(array):
    """Keeps None, so that optional operands pass through."""
    if array is None:
        return None
    raw = torch.from_numpy(np.ascontiguousarray(array).view(np.uint8)).cuda()
    return raw.view(getattr(torch, array.dtype.name))


def stream():
    return torch.cuda.current_stream().cuda_stream


def random_fp8(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(torch.float8_e4m3fn)


class Output:
    """A poisoned output with poisoned guards on both sides."""

    def __init__(self, shape, dtype="bfloat16"):
        self.buffer = torch.empty(
            int(np.prod(shape)) + 2 * GUARD, dtype=getattr(torch, dtype), device="cuda"
        )
        self.tensor = self.buffer[GUARD:-GUARD].view(*shape)

    def poisoned(self):
        self.buffer.fill_(float("nan"))
        return self.tensor

    def error(self, expected, real=...):
        """Over the rows that `real` selects. NaN if one is unwritten, or if a guard is written."""
        error = (self.tensor[real].double() - expected[real]).norm() / expected[real].norm()
        intact = self.buffer[:GUARD].isnan().all() & self.buffer[-GUARD:].isnan().all()
        return torch.where(intact, error, float("nan")).item()


def usable_configs(op, n, k, kernel, launches=("",), **choices):
    """Every config that the build accepts, among all combinations of the fields' values."""

    def usable(config):
        return _core.why_unusable(op, 1, n, k, 0, config) is None

    tiles = (
        " ".join([f"kernel={kernel}", *(f"{a}={b}" for a, b in zip(choices, values, strict=True))])
        for values in itertools.product(*choices.values())
    )
    configs = (f"{tile} {launch}".strip() for tile in tiles if usable(tile) for launch in launches)
    return list(filter(usable, configs))


def captured(calls):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        calls()
    return graph
