"""Every config of the grouped and the MXFP4 GEMMs on the GPU, and the routings that break them."""

import numpy as np
import pytest
from expert_calls import G128, MXFP4, Gemm, Output
from expert_checks import DenseMxfp4Checks, GroupedChecks, each_format, each_mode
from gpu_tensors import Gpu, captured, gpu, needs_hopper, stream, torch

from paddle_tune import _core

pytestmark = needs_hopper
each_four_bit_format = pytest.mark.parametrize("format", [G128, MXFP4], ids=str)
each_layout = pytest.mark.parametrize("layout", ["offsets", "masked"])


class TestOnTheGpu(GroupedChecks, DenseMxfp4Checks):
    device = Gpu


@each_mode
def test_every_barrier_in_few_experts(rng, format, layout):
    """Small enough for racecheck, and deep enough to go round the ring of stages."""
    assert Gemm(rng, Gpu, format, layout, [9, 0, 35], 48, 2336).wrong() == {}


def test_every_barrier_in_few_rounds_of_the_tile_queue(rng):
    """Each CTA gets more tiles than its queue has slots."""
    configs = [
        "tile_n=64 tile_m=16 groups_n=1 groups_k=2 split_k=2",
        "tile_n=256 tile_m=64 groups_n=4",
    ]
    gemm = Gemm(rng, Gpu, G128, "offsets", [1] * 700, 16, 272)
    assert gemm.wrong([f"kernel=wgmma tile_adaptive=1 {config}" for config in configs]) == {}


def test_every_barrier_in_few_dense_mxfp4_blocks(rng):
    assert Gemm(rng, Gpu, MXFP4, "dense", [9], 48, 2336).wrong() == {}


@each_format
def test_more_tiles_than_processors(rng, format, layout):
    counts = rng.choice([0, 0, 1, 16, 17, 33, 128, 260], 70)
    assert Gemm(rng, Gpu, format, layout, counts, 1040, 192).wrong() == {}


def test_dense_mxfp4_on_more_tiles_than_processors(rng):
    assert Gemm(rng, Gpu, MXFP4, "dense", [2309], 4112, 448).wrong() == {}


@each_format
@pytest.mark.parametrize("experts", [4, 300])
def test_garbage_routing_is_harmless(rng, format, layout, experts):
    gemm = Gemm(rng, Gpu, format, layout, [20, *[0] * (experts - 2), 50], 144, 544)
    real, rows = gemm.routing, gemm.x.shape[-2]
    garbage = [-3, 0, 5, rows - 1, rows, rows + 1, 2**31 - 1, -(2**31)]
    routings = [rng.choice(garbage, experts), np.resize([2**31 - 1, 0], experts), [-1] * experts]
    for routing in routings:
        gemm.routing = gpu(np.int32(routing))
        for config in gemm.configs():
            gemm.run(config=config)
            assert gemm.out.guards_are_intact(), config
    gemm.routing = real
    assert gemm.wrong([None]) == {}


@each_format
@pytest.mark.parametrize("experts", [4, 40, 260])
def test_routing_that_the_previous_kernel_has_just_changed(rng, format, layout, experts):
    """Our gather lets the GEMM start early, which then guesses its first tile from stale values."""
    counts = [130 if experts < 40 else 20, 3, *[0] * (experts - 3), 18]
    gemm = Gemm(rng, Gpu, format, layout, counts, 256, 544)
    stale = gpu(np.int32(counts[::-1] if layout == "masked" else np.cumsum(counts[::-1])))
    table, index = gemm.routing.clone()[None], gpu(np.int32([0]))
    configs = gemm.configs()[:: 1 + experts // 40]
    outs = [Output(Gpu, gemm.out.tensor.shape) for _ in configs]

    def calls():
        for config, out in zip(configs, outs, strict=True):
            out.poisoned()
            gemm.routing.copy_(stale)
            _core.gather_rows(table, index, gemm.routing[None], stream=stream())
            gemm.launch(out.tensor, config=config)

    graph = captured(calls)
    for _ in range(2):
        graph.replay()
        for config, out in zip(configs, outs, strict=True):
            gemm.out = out
            assert gemm.error() <= gemm.bound, config


@each_four_bit_format
@each_layout
def test_weights_past_four_gigabytes(rng, format, layout):
    experts, n, k = 1200, 1024, 7168
    gemm = Gemm(rng, Gpu, format, layout, [5], n, k)

    def last_of_many(tensor):
        many = tensor.new_empty(experts, *tensor.shape[1:])
        many[-1] = tensor[0]
        return many

    gemm.experts.tensors = {name: last_of_many(it) for name, it in gemm.experts.tensors.items()}
    gemm.routing = gpu(np.int32([0] * (experts - 1) + [5]))
    if layout == "masked":
        gemm.x, gemm.x_scale = last_of_many(gemm.x), last_of_many(gemm.x_scale)
        gemm.real += (experts - 1) * gemm.x.shape[1]
        gemm.out = Output(Gpu, (experts, gemm.x.shape[1], n))
    assert gemm.wrong([None, *gemm.configs()[1::4]]) == {}


@each_layout
def test_outputs_past_four_billion_elements(rng, layout):
    n, k, rows = 65536, 128, 65544
    small = Gemm(rng, Gpu, G128, "offsets", [0, 1], n, k)
    shape = (2, rows) if layout == "masked" else (rows,)
    x = small.x[:1].view(torch.uint8).repeat(*shape, 1).view(small.x.dtype)
    x_scale = small.x_scale[:1].repeat(*shape, 1)
    routing = gpu(np.int32([0, 2] if layout == "masked" else [rows - 2, rows]))
    out = torch.empty(*shape, n, device=x.device, dtype=torch.bfloat16)
    last = out[1, :2] if layout == "masked" else out[-2:]
    for config in [None, *Gpu.configs(G128.op(layout, 2), n, k)[1::6]]:
        last.fill_(float("nan"))
        small.experts.launch(layout, x, x_scale, routing, out, config=config)
        errors = (last - small.expected).norm(dim=1)
        assert (errors <= small.bound * small.expected.norm()).all(), config
