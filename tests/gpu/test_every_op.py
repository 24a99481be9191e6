"""What must hold for each tunable op alike, on the GPU. tests/core has its twin."""

import subprocess
import sys
from pathlib import Path

import pytest
from every_op import BOUND, EXPERT_OPS, OPS, call_of
from gpu_tensors import Output, captured, gpu, needs_hopper, stream, torch
from threads import rankings_on_a_worker_thread

from paddle_tune import _core

pytestmark = needs_hopper
each_op = pytest.mark.parametrize("name", OPS)


class OnGpu:
    def __init__(self, name, rng, m, n, k):
        call = call_of(name, rng, m, n, k)
        self.cell, self.launch, self.bound = call.cell, call.launch, call.gpu_bound
        self.inputs, self.expected = list(map(gpu, call.inputs)), gpu(call.expected)
        self.out = Output(call.expected.shape)

    def run(self, out=None, config=None):
        out = self.out.poisoned() if out is None else out
        self.launch(*self.inputs, out, config=config, stream=stream())
        return out

    def candidates(self):
        return list(dict(_core.candidates(*self.cell, 0)))

    def wrong(self, configs):
        errors = {}
        for config in configs:
            self.run(config=config)
            errors[config] = self.out.error(self.expected)
        return {config: error for config, error in errors.items() if not error <= self.bound}


@pytest.mark.parametrize(
    "name", ["dense", "contiguous", "masked", "mixed_mm", "gather_rows", *EXPERT_OPS]
)
@pytest.mark.parametrize("m", [17, 32, 129, 160])
def test_candidates_at_both_ends_of_their_bucket(rng, name, m):
    call = OnGpu(name, rng, m, 272, 1040)
    assert call.wrong(call.candidates()) == {}


@each_op
def test_tensor_parallel_shards(rng, name):
    for n, k in (2112, 192), (32, 448), (2112, 576), (32, 2736):
        assert OnGpu(name, rng, 33, n, k).wrong([None]) == {}


@pytest.mark.parametrize("name", ["dense", "matmul", "addmm", "mixed_mm"])
def test_offsets_past_four_gigabytes(rng, name):
    call = OnGpu(name, rng, 1, 65536, 128)
    by_row = call.inputs[: 2 if name == "dense" else 1]
    for m in 32769, 65537:
        call.inputs[: len(by_row)] = [
            row.view(torch.uint8).repeat(m, 1).view(row.dtype) for row in by_row
        ]
        out = torch.empty(m, 65536, device="cuda", dtype=torch.bfloat16)
        out[-2:] = float("nan")
        errors = (call.run(out)[-2:] - call.expected).norm(dim=1)
        assert (errors <= BOUND * call.expected.norm()).all(), m


@each_op
def test_the_same_bits_each_time_also_on_two_streams(rng, name):
    call = OnGpu(name, rng, 1, 256, 8192)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for config in call.candidates()[:4]:
        outs = call.out.tensor.new_full((100, *call.expected.shape), float("nan"))
        torch.cuda.synchronize()
        for index, out in enumerate(outs):
            with torch.cuda.stream(streams[index % 2]):
                call.run(out, config)
        torch.cuda.synchronize()
        assert (outs == outs[0]).all(), config


@each_op
def test_operands_that_the_previous_kernel_has_just_written(rng, name):
    """Our gather lets its successor start early, and here restores an operand that was zeroed."""
    call = OnGpu(name, rng, 16, 1024, 1024)
    expected = call.run().clone()
    assert call.out.error(call.expected) <= call.bound
    words = [it.view(torch.uint8).view(-1, 4) for it in call.inputs]
    steps = [
        (it, it.clone(), torch.arange(len(it), device="cuda"), torch.zeros_like(expected))
        for it in words
    ]

    def chain():
        for operand, copy, index, out in steps:
            operand.zero_()
            _core.gather_rows(copy, index, operand, stream=stream())
            call.run(out)

    graph = captured(chain)
    for _ in range(5):
        graph.replay()
        assert [torch.equal(out, expected) for *_, out in steps] == [True] * len(steps)


@each_op
def test_untuned_calls_on_a_worker_thread_rank_once(rng, monkeypatch, name):
    call = OnGpu(name, rng, 16, 256, 512)
    _core.reset_counters()
    assert rankings_on_a_worker_thread(monkeypatch, call.run) == 1
    assert call.out.error(call.expected) <= call.bound


def first_calls_inside_captures(rng):
    for name in OPS:
        call = OnGpu(name, rng, 70, 256, 512)
        captured(call.run).replay()
        replayed = call.out.tensor.clone()
        assert call.out.error(call.expected) <= call.bound, name
        assert torch.equal(call.run(), replayed), name


def test_each_ops_first_call_inside_a_capture():
    here = Path(__file__).parent
    script = f"""
import sys; sys.path[:0] = {[str(here), str(here.parent)]}
import numpy, test_every_op
test_every_op.first_calls_inside_captures(numpy.random.default_rng(0))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
