"""Moves NumPy operands to the GPU and back. Importing this skips a test file without a GPU.

With PADDLE_TUNE_DRY_RUN=1, the tests of GEMMs, routing and MLPs run on the CPU's kernels instead.
That finds a mistake in a test before it takes a GPU's time.
"""

import functools
import itertools
import os
from types import SimpleNamespace

import numpy as np
import pytest
from expert_calls import DTYPES

from paddle_tune import _core

IS_DRY_RUN = os.environ.get("PADDLE_TUNE_DRY_RUN") == "1"
if _core.gpu_count() == 0 and not IS_DRY_RUN:
    pytest.skip("needs a GPU", allow_module_level=True)
torch = pytest.importorskip("torch")

DEVICE, ORDINAL = ("cpu", _core.CPU) if IS_DRY_RUN else ("cuda", 0)
IS_HOPPER = _core.device_info(ORDINAL)["compute_capability"] == 90
needs_gpu = pytest.mark.skipif(IS_DRY_RUN, reason="needs a GPU")
needs_hopper = pytest.mark.skipif(not IS_HOPPER, reason="needs Hopper")
GUARD = 256
PLAIN_LAUNCH = ""
# Each kernel takes those whose fields it has.
LAUNCHES = (
    PLAIN_LAUNCH,
    "split_k=3",
    "cluster_n=2",
    "cluster_n=2 cluster_m=2",
    "cluster_n=4 cluster_m=2",
    "split_k=2 cluster_n=2 cluster_m=2",
    "split_k=8 resident=2",
    "resident=2",
    "resident=3",
    "resident=2 spare=1",
    "split_k=2 resident=3 spare=1",
    "stages=4",
    "warps_k=1",
    "warps_k=2 split_k=8",
    "warps_k=3 stages=4",
    "warps_k=4",
    "warps_k=8",
)


def gpu(array):
    """Keeps None, so that optional operands pass through."""
    if array is None:
        return None
    if array.size == 0:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=DEVICE)
    raw = torch.from_numpy(np.ascontiguousarray(array).view(np.uint8)).to(
        DEVICE, copy=True, non_blocking=True
    )
    return raw.view(getattr(torch, array.dtype.name))


def stream():
    return 0 if IS_DRY_RUN else torch.cuda.current_stream().cuda_stream


def synchronize():
    if not IS_DRY_RUN:
        torch.cuda.synchronize()


def on_two_streams(calls):
    streams = [None if IS_DRY_RUN else torch.cuda.Stream() for _ in range(2)]
    synchronize()
    for call, own in zip(calls, itertools.cycle(streams)):
        with torch.cuda.stream(own):
            call()
    synchronize()


def why_unsupported(op, n, k):
    """Hopper and the CPU run everything, so there a refusal is a failure and no reason to skip."""
    return None if IS_HOPPER or IS_DRY_RUN else _core.why_unsupported(op, n, k, ORDINAL)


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


def usable(op, n, k, configs):
    return [it for it in configs if _core.why_unusable(op, 1, n, k, ORDINAL, it) is None]


def usable_configs(op, n, k, kernel, launches=(PLAIN_LAUNCH,), **choices):
    """Every config that the build accepts, among all combinations of the fields' values."""
    tiles = (
        " ".join([f"kernel={kernel}", *(f"{a}={b}" for a, b in zip(choices, values, strict=True))])
        for values in itertools.product(*choices.values())
    )
    return with_launches(op, n, k, usable(op, n, k, tiles), launches)


def with_launches(op, n, k, tiles, launches):
    return usable(op, n, k, (f"{tile} {launch}".strip() for tile in tiles for launch in launches))


@functools.cache
def compiled_tiles(op):
    if IS_DRY_RUN:
        return [_core.candidates(op, 64, 256, 256, ORDINAL)[-1][0]]
    find, few = functools.partial(usable_configs, op, 256, 256), [1, 2, 3, 4]
    if _core.parse_gemm_op(op) is None or _core.parse_gemm_op(op)["packing"] == "fp8_block":
        sizes = [16, 32, 64, 96, 128, 160, 192, 256]
        return find("wgmma", tile_n=sizes, tile_m=sizes, tile_swapped=[0, 1], tile_boxes=range(6))
    tiles = {"tile_n": range(64, 513, 64), "tile_m": range(8, 257, 8), "tile_adaptive": [0, 1]}
    hoppers = find("wgmma", **tiles, groups_n=few, groups_k=few) if IS_HOPPER else []
    assert hoppers or not IS_HOPPER
    return hoppers + find("mma", tile_n=[32, 64, 128, 256, 512], tile_m=[8, 16, 32, 64])


def every_config(op, n, k, *launches):
    """The untuned choice, and each compiled tile with each of these launches, or of all."""
    configs = with_launches(op, n, k, compiled_tiles(op), launches or LAUNCHES)
    assert len(configs) >= 3 or IS_DRY_RUN
    return [None, *configs]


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

    configs = staticmethod(every_config)


def captured(calls):
    if IS_DRY_RUN:
        return SimpleNamespace(replay=calls)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        calls()
    return graph
