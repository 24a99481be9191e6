import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, blocks, poisoned

from paddle_tune import _core

ANY_FLOAT = st.sampled_from(list(DTYPES))


def quantize(w, groupsize=-1, scale_dtype="float16"):
    *experts, k, n = w.shape
    weight, q = np.full((*experts, n // 2, k), 0x55, np.int8), np.full(w.shape, 99, np.int8)
    groups = [blocks(k, groupsize)] if groupsize > 0 else []
    scale = poisoned((*experts, *groups, n), scale_dtype)
    _core.quantize_int4_mse(w, weight, scale, groupsize=groupsize)
    _core.unpack_int4(weight, q)
    return q, scale.astype(np.float64)


def errors(w, q, scale, groupsize):
    """Squared, of each scale group."""
    squares = (w.astype(np.float64) - q * reference.per_weight(scale, len(w), groupsize)) ** 2
    return np.add.reduceat(squares, range(0, len(w), groupsize if groupsize > 0 else len(w)))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    k=st.integers(1, 20),
    n=st.integers(1, 20),
    groupsize=st.sampled_from([-1, 32, 64, 128]),
    dtype=ANY_FLOAT,
    scale_dtype=ANY_FLOAT,
)
def test_weights_are_nearest_and_no_group_is_worse_than_absmax(k, n, groupsize, dtype, scale_dtype):
    rng = np.random.default_rng(k * n)
    w = rng.standard_t(5, (16 * k, 16 * n)) * 10 ** rng.uniform(-5, 2, 16 * n)
    w = w.astype(DTYPES[dtype])
    q, scale = quantize(w, groupsize, scale_dtype)
    ratios = w.astype(np.float64) / reference.per_weight(scale, len(w), groupsize)
    assert np.abs(q - ratios.clip(-8, 7)).max() < 0.50001
    absmax = errors(w, *reference.quantize_int4(w, groupsize, scale_dtype), groupsize)
    assert (errors(w, q, scale, groupsize) <= absmax * 1.0001).all()


@pytest.mark.parametrize("groupsize", [-1, 32, 128])
def test_the_error_is_near_that_of_an_exhaustive_search(rng, groupsize):
    w = rng.standard_normal((1024, 16), np.float32)
    absmax = np.abs(w.reshape(-1, groupsize if groupsize > 0 else len(w), 16)).max(1)
    tried = []
    for divisor in np.outer([1, -1], np.geomspace(5, 30, 100)).ravel():
        scale = absmax / divisor if groupsize > 0 else absmax[0] / divisor
        q = np.rint(w / reference.per_weight(scale, len(w), groupsize)).clip(-8, 7)
        tried.append(errors(w, q, scale, groupsize))
    assert errors(w, *quantize(w, groupsize), groupsize).sum() < 1.02 * np.min(tried, 0).sum()


@pytest.mark.parametrize("size", [2.0**-100, 1, 2.0**100])
def test_weights_on_a_grid_are_found_again(rng, size):
    q, scale = rng.integers(-8, 8, (64, 32)), rng.choice([-size, size, 3 * size], 32)
    q[0], q[:, 3], scale[3] = -8, 0, 0
    found = quantize((q * scale).astype(np.float32), scale_dtype="bfloat16")
    assert (found[0] == q).all() and (found[1] == scale).all()


def test_a_stack_that_fills_the_threads_equals_its_experts(rng):
    w = rng.standard_normal((3, 320, 272), np.float32)
    for whole, *parts in zip(quantize(w, 128), *(quantize(it, 128) for it in w), strict=True):
        np.testing.assert_array_equal(whole, parts)


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, r"w\[0, 150\] is NaN"), (1e6, "overflows float16"), (1e-9, "underflows float16")],
)
def test_what_a_scale_cannot_hold_is_named(rng, value, message):
    w = rng.standard_normal((32, 160), np.float32)
    w[:, 150] = value
    with pytest.raises(ValueError, match=message):
        quantize(w)
