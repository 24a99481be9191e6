import itertools
import json
import re

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, poisoned, relative_error

import paddle_tune
from paddle_tune import _core

BOUND = reference.ERROR_BOUND | {"float32": 1e-6}
BIASES = ["none", "row", "full"]
BASELINE = "kernel=cpu tile_m=16 tile_n=16 tile_k=128 vector_bits=128"


def among_nans(values, offset=1):
    """A copy, aligned only to an element, whose neighbours spoil a sum that reads past it."""
    buffer = np.full(values.size + offset + 64, np.nan, values.dtype)
    view = buffer[offset : offset + values.size].reshape(values.shape)
    view[...] = values
    return view


def operands(rng, tokens, n, k, dtype="float32", transposed=False, bias="none"):
    def random(*shape):
        return among_nans(rng.standard_normal(shape).astype(DTYPES[dtype]))

    shapes = {"row": (n,), "full": (*tokens, n)}
    b = random(n, k).T if transposed else random(k, n)
    return random(*tokens, k), b, random(*shapes[bias]) if bias in shapes else None


def exact(a, b, bias):
    product = a.astype(np.float64) @ b.astype(np.float64)
    return product if bias is None else product + bias.astype(np.float64)


def matmul(a, b, bias, **options):
    out = among_nans(poisoned((*a.shape[:-1], b.shape[1]), a.dtype.name))
    _core.matmul(a, b, out, bias=bias, **options)
    assert np.isnan(out.base.astype(np.float32)).sum() == out.base.size - out.size
    return out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("m", "bias"), [(1, "none"), (129, "row"), (160, "full")])
def test_every_config_at_the_ends_of_a_bucket(rng, m, bias, transposed, dtype):
    n, k = 259, 2051
    tensors = operands(rng, (m,), n, k, dtype, transposed, bias)
    expected = exact(*tensors)
    candidates = _core.candidates(_core.matmul_op(dtype, transposed, bias), m, n, k, _core.CPU)
    assert len(candidates) >= 4
    for config in [*dict(candidates), BASELINE]:
        assert relative_error(matmul(*tensors, config=config), expected) < BOUND[dtype], config


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    tokens=st.lists(st.integers(1, 6), max_size=3),
    n=st.integers(1, 70),
    k=st.integers(1, 140),
    dtype=st.sampled_from(list(DTYPES)),
    transposed=st.booleans(),
    bias=st.sampled_from(BIASES),
    config=st.sampled_from([None, BASELINE]),
)
def test_any_size_is_rounded_once(tokens, n, k, dtype, transposed, bias, config):
    tensors = operands(np.random.default_rng(n * k), tokens, n, k, dtype, transposed, bias)
    rounding = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-24}[dtype]
    out = matmul(*tensors, config=config).astype(np.float64)
    np.testing.assert_allclose(out, exact(*tensors), rtol=rounding, atol=1e-6 * k)


def test_the_cpu_keeps_full_float32_when_tf32_is_allowed(rng):
    tensors = operands(rng, (9,), 33, 500)
    assert relative_error(matmul(*tensors, tf32=True), exact(*tensors)) < BOUND["float32"]


@pytest.mark.parametrize("transposed", [False, True])
def test_an_infinity_stays_in_its_row_and_column(rng, transposed):
    a, b, _ = operands(rng, (5,), 7, 13, transposed=transposed)
    a[2, -1] = b[-1, 6] = np.inf
    np.testing.assert_allclose(matmul(a, b, None), exact(a, b, None), atol=1e-5)


def test_out_may_be_the_full_bias(rng):
    a, b, bias = operands(rng, (40,), 35, 50, bias="full")
    expected = exact(a, b, bias)
    _core.matmul(a, b, bias, bias=bias)
    assert relative_error(bias, expected) < BOUND["float32"]


@pytest.mark.parametrize(("tokens", "n"), [((0,), 5), ((2, 0), 5), ((3,), 0)])
def test_an_empty_output_looks_nothing_up(rng, tokens, n):
    assert matmul(*operands(rng, tokens, n, 7, bias="row")).shape == (*tokens, n)
    assert paddle_tune.stats()["misses"] == 0


def test_each_variant_has_a_key_of_its_own(rng):
    variants = list(itertools.product(DTYPES, [False, True], BIASES, [False, True]))
    for dtype, transposed, bias, tf32 in variants:
        matmul(*operands(rng, (5,), 3, 7, dtype, transposed, bias), tf32=tf32)
    keys = {f"{_core.matmul_op(*variant)}-8x3x7" for variant in variants}
    assert set(paddle_tune.stats()["missed"]) == keys
    assert len(keys) == 24
    assert {"matmul.bfloat16-8x3x7", "addmm.float32.t.full.tf32-8x3x7"} < keys


@pytest.mark.parametrize("op", ["matmul.float16.tf32", "matmul.float32.full", "addmm.int8"])
def test_other_names_are_no_ops(op):
    assert "no op named" in _core.why_unsupported(op, 3, 7)


def test_an_entry_is_what_runs(rng, tmp_path):
    tensors = operands(rng, (5,), 60, 1001)
    forced = matmul(*tensors, config=BASELINE)
    assert not np.array_equal(matmul(*tensors), forced)
    entry = f"paddle_tune/1 device={_core.device_info(_core.CPU)['name']} {BASELINE}\n"
    (tmp_path / "a.json").write_text(json.dumps({"matmul.float32-8x60x1001": entry}))
    paddle_tune.load(tmp_path / "a.json")
    assert np.array_equal(matmul(*tensors), forced)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": ones(2, 3, dtype=np.float64)}, TypeError, "a is float64"),
        ({"b": ones(3, 4, dtype=np.float16)}, TypeError, "b, which follows a, is float16"),
        ({"bias": ones(4, dtype=np.float16)}, TypeError, "bias, which follows a, is float16"),
        ({"out": ones(2, 4, dtype=np.float16)}, TypeError, "out, which follows a, is float16"),
        ({"a": ones(2, 5)}, ValueError, "a has shape [2, 5]"),
        ({"b": ones(3)}, ValueError, "b has shape [3]"),
        ({"a": ones(2, 0), "b": ones(0, 4)}, ValueError, "K=0"),
        ({"bias": ones(1, 4)}, ValueError, "must be [N] = [4] or [..., N] = [2, 4]"),
        ({"out": ones(4, 2)}, ValueError, "out has shape [4, 2]"),
        ({"a": ones(3, 2).T}, ValueError, "a has shape [2, 3] and strides [1, 2]"),
        ({"b": ones(3, 8)[:, :4]}, ValueError, "b has shape [3, 4] and strides [8, 1]"),
        ({"bias": ones(8)[::2]}, ValueError, "bias has shape [4] and strides [2]"),
        ({"config": "kernel=cublaslt version=130100"}, ValueError, "cannot run matmul.float32"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(change, error, message):
    arguments = {"a": ones(2, 3), "b": ones(3, 4), "out": ones(2, 4)} | change
    with pytest.raises(error, match=re.escape(message)):
        _core.matmul(**arguments)
    assert (arguments["out"] == 1).all()
