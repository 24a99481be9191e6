"""The MoE layer on the GPU."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
from expert_calls import FP8, G64_ZEROS, G128, MXFP4, Output
from gpu_tensors import Gpu, captured, gpu, needs_hopper, torch
from moe_checks import Layer, MoeChecks, each_format

pytestmark = needs_hopper


class TestOnTheGpu(MoeChecks):
    device = Gpu


@pytest.mark.parametrize("format", [G128, FP8], ids=str)
@pytest.mark.parametrize("count", [3, 65])
def test_every_barrier_in_few_tokens(rng, format, count):
    layer = Layer(rng, Gpu, format, 3, 528, 272)
    layer.check(layer.tokens(rng, count, 16))


def replay_with_other_routing(rng, format, count, top_k):
    layer = Layer(rng, Gpu, format, 40, 288, 64)
    tensors, out = list(map(gpu, layer.tokens(rng, count, top_k))), Output(Gpu, (count, 288))
    graph = captured(lambda: layer.launch(tensors, out.poisoned()))
    for _ in range(3):
        tokens = layer.tokens(rng, count, top_k)
        for tensor, array in zip(tensors, tokens, strict=True):
            tensor.copy_(gpu(array))
        graph.replay()
        assert Gpu.get(out.tensor).tobytes() == layer.run(tokens).tobytes()
    return layer, tokens, Gpu.get(out.tensor)


@each_format
@pytest.mark.parametrize("count", [4, 200])
def test_a_graph_replays_with_other_routing(rng, format, count):
    layer, tokens, out = replay_with_other_routing(rng, format, count, 8)
    layer.check(tokens, out)


def test_a_graph_of_several_chunks(rng):
    assert replay_with_other_routing(rng, G128, 4097, 16)[2].any()


@pytest.mark.parametrize("format", [G64_ZEROS, MXFP4, FP8], ids=str)
@pytest.mark.parametrize("count", [8, 200])
def test_layers_that_feed_each_other_through_one_workspace(rng, format, count):
    """Each launch may start before the last has ended, on memory that holds other routing."""
    layer = Layer(rng, Gpu, format, 16, 512, 128, limit=2.0)
    steps = [list(map(gpu, layer.tokens(rng, count, 8))) for _ in range(7)]
    workspace = steps[0][0].new_empty(8 << 20)

    def chain(pause):
        for step, following in itertools.pairwise(steps):
            layer.launch(step, following[0], workspace=workspace)
            pause()

    chain(torch.cuda.synchronize)
    one_by_one = steps[-1][0].clone()
    graph = captured(lambda: chain(lambda: None))
    for _ in range(10):
        for x, *_ in steps[1:]:
            x.fill_(float("nan"))
        graph.replay()
        assert torch.equal(steps[-1][0], one_by_one)


def test_the_same_bits_on_two_streams(rng):
    layer = Layer(rng, Gpu, G128, 16, 512, 128)
    tensors = list(map(gpu, layer.tokens(rng, 40, 8)))
    outs, streams = (
        tensors[0].new_full((100, 40, 512), float("nan")),
        [torch.cuda.Stream() for _ in range(2)],
    )
    torch.cuda.synchronize()
    for index, out in enumerate(outs):
        with torch.cuda.stream(streams[index % 2]):
            layer.launch(tensors, out)
    torch.cuda.synchronize()
    assert (outs == outs[0]).all()


def test_a_first_call_inside_a_capture():
    here = Path(__file__).parent
    script = f"""
import sys; sys.path[:0] = {[str(here), str(here.parent)]}
import numpy, test_moe
test_moe.replay_with_other_routing(numpy.random.default_rng(0), test_moe.G64_ZEROS, 200, 8)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
