"""Moves NumPy operands to the GPU and back. Importing this skips a test file without a GPU."""

import functools
import itertools

import numpy as np
import pytest
from expert_calls import DTYPES

from paddle_tune import _core

if _core.gpu_count() == 0:
    pytest.skip("needs a GPU", allow_module_level=True)
torch = pytest.importorskip("torch")

needs_hopper = pytest.mark.skipif(
    _core.device_info(0)["compute_capability"] != 90, reason="needs Hopper"
)
GUARD = 256
FOUR_BIT_LAUNCHES = (
    "",
    "split_k=3",
    "cluster_n=2",
    "cluster_n=4 cluster_m=2",
    "split_k=2 cluster_n=2 cluster_m=2",
    "split_k=8 resident=2",
    "resident=3",
)
ADAPTIVE_LAUNCHES = (
    "cluster_n=2",
    "resident=2",
    "resident=2 spare=1",
    "split_k=2 resident=3 spare=1",
)
BLOCK_SCALED_LAUNCHES = (
    "",
    "resident=2",
    "cluster_n=2",
    "cluster_n=2 cluster_m=2",
    "split_k=3",
    "split_k=8 resident=2",
)


def gpu(array):
    """Keeps None, so that optional operands pass through."""
    if array is None:
        return None
    if array.size == 0:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cuda")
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


@functools.cache
def four_bit_configs(op, n, k, launches=FOUR_BIT_LAUNCHES):
    tokens, channels = range(8, 257, 8), [64, 128, 192, 256]
    tiles = {"tile_n": channels, "groups_n": [1, 2, 3, 4]}
    configs = usable_configs(op, n, k, "mma", tile_n=[32, 64, 128], tile_m=tokens)
    if "grouped" not in op:
        fixed = {
            "tile_n": channels,
            "tile_m": tokens,
            "groups_n": [1, 2, 3, 4],
            "groups_k": [1, 2, 3, 4],
        }
        configs += usable_configs(op, n, k, "wgmma", launches, **fixed)
    adaptive = usable_configs(
        op,
        n,
        k,
        "wgmma",
        dict.fromkeys(launches + ADAPTIVE_LAUNCHES),
        **tiles,
        tile_m=range(16, 193, 16),
        groups_k=[1, 2],
        tile_adaptive=[1],
    )
    assert adaptive or "rounded" in op or _core.device_info(0)["compute_capability"] != 90
    assert len(configs + adaptive) >= 5
    return configs + adaptive


@functools.cache
def block_scaled_configs(op, n, k):
    sizes = [16, 32, 64, 96, 128, 160, 192, 256]
    tiles = {"tile_n": sizes, "tile_m": sizes, "tile_swapped": [0, 1], "tile_boxes": range(6)}
    configs = usable_configs(op, n, k, "wgmma", BLOCK_SCALED_LAUNCHES, **tiles)
    assert len(configs) >= 5
    return configs


class Gpu:
    """The twin of expert_calls.Cpu."""

    ragged_shape = 272, 1120
    put = staticmethod(gpu)
    wide = staticmethod(lambda tensor: tensor.double())
    options = staticmethod(lambda: {"stream": stream()})

    @staticmethod
    def get(tensor):
        name = str(tensor.dtype).removeprefix("torch.")
        dtype = np.dtype(DTYPES.get(name, name))
        if tensor.numel() == 0:
            return np.empty(tensor.shape, dtype)
        return tensor.contiguous().view(torch.uint8).cpu().numpy().view(dtype)

    @staticmethod
    def configs(op, n, k):
        return [
            None,
            *(block_scaled_configs if op.startswith("fp8_") else four_bit_configs)(op, n, k),
        ]


def captured(calls):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        calls()
    return graph
