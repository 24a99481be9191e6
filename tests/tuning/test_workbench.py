import ml_dtypes
import numpy as np
import pytest

from paddle_tune import _core
from paddle_tune.tuning.arena import Arena
from paddle_tune.tuning.workloads.numbers import E4M3, STORAGE, decode
from paddle_tune.tuning.workloads.protocol import Operand

COUNT = 2**16


@pytest.fixture(params=[_core.CPU, *range(min(_core.gpu_count(), 1))])
def device(request):
    return request.param


@pytest.fixture
def bench(device):
    return _core.Workbench(device)


def filled(bench, dtype, seed=1, low=0.0, high=0.0):
    address = bench.allocate(4 * COUNT)
    bench.fill(address, COUNT, dtype, seed, low, high)
    data = bench.read([address], COUNT * STORAGE[dtype].itemsize)
    return decode(data, dtype).astype(np.float64)


@pytest.mark.parametrize("dtype", [E4M3, "bfloat16"])
def test_every_bit_pattern_decodes_as_in_ml_dtypes(dtype):
    patterns = np.arange(256 ** STORAGE[dtype].itemsize).astype(STORAGE[dtype])
    expected = patterns.view(getattr(ml_dtypes, dtype)).astype(np.float32)
    np.testing.assert_array_equal(decode(patterns.tobytes(), dtype), expected)


def test_e4m3_values_are_finite_and_bell_shaped(bench):
    values = filled(bench, E4M3)
    assert np.isfinite(values).all()
    assert abs(values.mean()) < 0.1
    assert 0.55 < np.mean(np.abs(values) < values.std()) < 0.75
    assert len(np.unique(values)) > 40


def test_bytes_take_every_value_and_follow_the_seed(bench):
    values = filled(bench, "int8")
    assert len(np.unique(values)) == 256
    assert (values == filled(_core.Workbench(_core.CPU), "int8")).all()
    assert np.mean(values == filled(bench, "int8", seed=2)) < 0.01


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_floats_cover_their_range(bench, dtype):
    values = filled(bench, dtype, low=-1, high=3)
    assert -1 <= values.min() < -0.98
    assert 2.96 < values.max() <= 3
    assert values.mean() == pytest.approx(1, abs=0.03)


def test_poison_is_nan_and_is_counted(bench):
    address = bench.allocate(2 * COUNT)
    bench.poison(address, COUNT)
    bench.write(address + 10, bytes(6))
    assert bench.count_poisoned(address, COUNT) == COUNT - 3
    for dtype in "float16", "bfloat16":
        assert np.isnan(decode(bench.read([address], 2), dtype)).all()


def test_a_recording_runs_at_each_replay(bench):
    address = bench.allocate(2 * COUNT)
    recording = bench.record(lambda: bench.poison(address, COUNT))
    for _ in range(2):
        bench.write(address, bytes(2 * COUNT))
        bench.replay(recording)
        assert bench.count_poisoned(address, COUNT) == COUNT
    times = bench.finish()
    assert len(times) == 2
    assert min(times) > 0
    assert bench.finish() == []


def test_weights_have_distinct_copies_that_outgrow_the_cache(device):
    l2_bytes = _core.device_info(device)["l2_bytes"]
    arena = Arena(device)
    arena.lay_out({"x": Operand("int8", (64,)), "w": Operand("int8", (l2_bytes,), is_weight=True)})
    assert arena.copies == 3
    starts = [arena.bench.read([arena.address("w", copy)], 64) for copy in range(3)]
    assert len(set(starts)) == 3
    assert arena.address("x", 2) == arena.address("x", 0)


def test_a_layout_that_cannot_fit_leaves_the_arena_usable(device):
    arena, small = Arena(device), {"x": Operand("int8", (4, 64))}
    arena.lay_out(small)
    before = arena.read_rows("x", [3])
    with pytest.raises(MemoryError, match="GiB is free"):
        arena.lay_out({"x": Operand("int8", (2**50,))})
    arena.lay_out(small)
    assert (arena.read_rows("x", [3]) == before).all()
