"""torch callables go through `sweep` on the GPU."""

import pytest
from gpu_tensors import torch

import paddle_tune

SPIN = 200_000  # Clocks: 100 microseconds or more.


def sweep(tmp_path, calls, **options):
    notices = []
    (result,) = paddle_tune.sweep(
        *("double", [{"n": 1 << 20}], {"way": list(calls)}),
        lambda config, shape: calls[config["way"]],
        inputs=lambda shape: (torch.randn(shape["n"], device="cuda"),),
        reference=lambda shape, x: 2 * x.cpu().numpy(),
        output=tmp_path / "sweep.json",
        notify=notices.append,
        **options,
    )
    return result, "\n".join(notices)


def fast(x):
    return (x * 4) / 2  # With a temporary from torch's pool.


def slow(x):
    torch.cuda._sleep(SPIN)
    return x + x


def test_graphs_time_torch_from_a_side_stream_and_wrong_configs_are_skipped(tmp_path):
    calls = {"slow": slow, "idle": torch.empty_like, "wrong": lambda x: 3 * x, "fast": fast}
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        result, notices = sweep(tmp_path, calls, baseline=lambda shape, x: slow(x))
        assert torch.cuda.current_stream() == side
    assert (result.config, result.clock) == ({"way": "fast"}, "graph"), notices
    assert 1 < result.us < 50 < result.baseline_us < 1000
    kinds = {config: fault.kind for config, fault in result.failures.items()}
    assert kinds == {'way="idle"': "wrong", 'way="wrong"': "wrong"}
    assert paddle_tune.BestConfigs("double", tmp_path / "sweep.json").get(n=1 << 20)


def waits_for_the_host(x):
    x[0].item()
    return slow(x)


def on_the_default_stream(x):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return slow(x)


@pytest.mark.parametrize("uncapturable", [waits_for_the_host, on_the_default_stream])
def test_a_callable_that_no_graph_holds_puts_its_shape_on_the_clock(tmp_path, uncapturable):
    result, notices = sweep(tmp_path, {"fast": fast, "uncapturable": uncapturable})
    assert (result.config, result.clock, result.failures) == ({"way": "fast"}, "host", {}), notices
    assert 'because of way="uncapturable"' in notices
    assert sweep(tmp_path, {"fast": fast}, force=True)[0].clock == "graph"
