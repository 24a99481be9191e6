"""Checks and times contenders: cold weights, CUDA graphs, interleaved replays, the median."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

FP8 = torch.float8_e4m3fn
ERROR_BOUND = 3e-3
FAST_ERROR_BOUND = 1e-2
ROUNDS = 11
LONG_CALL_ROUNDS = 31  # Their times swing with the card's power control.
LONG_CALL_US = 200


@dataclass
class Contender:
    call: Callable[[int], object]  # With this copy of the weights.
    copies: int
    error: Callable[[], float] | None  # Of the output of call(0); None if it has none.
    bound: float = ERROR_BOUND


def cold_bytes() -> int:
    return 3 * int(torch.cuda.get_device_properties(0).L2_cache_size)


def copies_of(*weights: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    count = math.ceil(cold_bytes() / weights[0].nbytes)
    return [weights, *(tuple(weight.clone() for weight in weights) for _ in range(count - 1))]


def random_fp8(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(FP8)


def sample(size: int, count: int = 96) -> torch.Tensor:
    """Indices spread over the size, with both ends."""
    return torch.linspace(0, size - 1, min(size, count), device="cuda").long()


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return float((result.double() - expected).norm() / expected.norm())


def stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)


def wrong_ones(contenders: dict[str, Contender], out: torch.Tensor) -> dict[str, float]:
    """Calls each contender once, which also warms it up. Gives the errors that are over bound."""
    errors = {}
    for name, contender in contenders.items():
        out.fill_(math.nan)
        contender.call(0)
        if contender.error and not (error := contender.error()) <= contender.bound:
            errors[name] = error
    return errors


@cache
def _ballast() -> torch.Tensor:
    return torch.zeros(cold_bytes() // 4, device="cuda")


def _replay(graph: torch.cuda.CUDAGraph) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    _ballast().sum()  # Empties L2 of the weights, and keeps the GPU busy while the graph is sent.
    start.record()
    graph.replay()
    end.record()
    return start, end


def _capture(
    contender: Contender, calls: int, between: Callable[[], object] | None
) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for index in range(calls):
        contender.call(index % contender.copies)
        if between:
            between()
    graph.capture_end()
    return graph


def microseconds(
    contenders: dict[str, Contender], between: Callable[[], object] | None = None
) -> dict[str, float]:
    """Per call, `between` included. All contenders get the same number of calls in a graph."""
    start, end = _replay(_capture(next(iter(contenders.values())), 1, between))
    end.synchronize()
    estimate = start.elapsed_time(end) * 1e3
    calls = 1 if estimate > 2 * LONG_CALL_US else min(max(round(1000 / estimate), 8), 48)
    graphs = [(name, _capture(each, calls, between)) for name, each in contenders.items()]
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {n: [] for n in contenders}
    for turn in range(1 + (ROUNDS if calls > 1 else LONG_CALL_ROUNDS)):
        first = turn % len(graphs)
        for name, graph in graphs[first:] + graphs[:first]:
            events[name].append(_replay(graph))
    torch.cuda.synchronize()
    return {
        name: round(statistics.median(a.elapsed_time(b) for a, b in pairs[1:]) * 1e3 / calls, 3)
        for name, pairs in events.items()
    }
