"""Between NumPy arrays, which may hold ml_dtypes, and Paddle tensors. Skips without Paddle."""

from contextlib import contextmanager

import numpy as np
import pytest
from reference import BFLOAT16, E4M3

paddle = pytest.importorskip("paddle")
paddle.set_device("cpu")

_CARRIERS = {"float8_e4m3fn": np.int8, "bfloat16": np.int16}


def tensor(array):
    name = array.dtype.name
    if name not in _CARRIERS:
        return paddle.to_tensor(array)
    if array.size == 0:
        return paddle.empty(array.shape, name)
    return paddle.to_tensor(np.ascontiguousarray(array).view(_CARRIERS[name])).view(name)


def tensors(*arrays):
    return tuple(map(tensor, arrays))


def array(value):
    views = {paddle.float8_e4m3fn: E4M3, paddle.bfloat16: BFLOAT16}
    data = value.numpy()
    return data.view(views.get(value.dtype, data.dtype))


def same_bits(left, right):
    left, right = (v if isinstance(v, np.ndarray) else array(v) for v in (left, right))
    return (left.dtype, left.shape, left.tobytes()) == (right.dtype, right.shape, right.tobytes())


@contextmanager
def ops_that_ran():
    """The names of our ops that are called, or put into a graph."""
    from paddle_tune.ops import _shared

    names, call = [], _shared._call
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_shared, "_call", lambda op, *given: names.append(op) or call(op, *given))
        yield names


def translated(function, *inputs, afresh=True):
    """Paddle's default for to_static, which follows the bytecode. It must give one graph."""
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
    from paddle.jit.sot.utils import min_graph_size_guard, strict_mode_guard

    def whole(given):
        return function(*given)

    if afresh:
        OpcodeExecutorCache().clear()
    cache = OpcodeExecutorCache().cache
    with min_graph_size_guard(0), strict_mode_guard(True):
        result = paddle.jit.to_static(whole, full_graph=False, backend=None)(list(inputs))
    assert list(cache) == [whole.__code__], "the graph broke, and a callee was traced alone"
    for (code, _), _ in cache[whole.__code__][0]:
        assert not any(name.startswith("$") for name in code.co_names), "the graph broke"
    return result
