"""Between NumPy arrays, which may hold ml_dtypes, and Paddle tensors. Skips without Paddle."""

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
