"""Tensors that a fuzzer's input describes in JSON, so that one changed size changes them together.

A tensor is "DTYPE SIZE ...", where a size is a number or a name in the input's `sizes`, and "K/32"
rounds up. Its contents are random, unless the input's `values` list some to repeat.
"""

import json
import math
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (It gives NumPy the names of its dtypes.)
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
MOST_ELEMENTS = 1 << 17
DTYPES = ["int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float8_e4m3fn"]


class Described(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, Array]


def _size(text: str, sizes: dict[str, Any]) -> int:
    size, *divisors = (sizes[it] if it in sizes else int(it) for it in text.split("/"))
    parts = math.prod(divisors)
    return -(-size // parts) if parts > 0 else 1  # As a groupsize of -1 means one group.


def _tensor(text: str, sizes: dict[str, Any], values: Any, rng: np.random.Generator) -> Array:
    dtype, *words = text.split()
    shape = [_size(word, sizes) for word in words]
    if dtype not in DTYPES or math.prod(shape) > MOST_ELEMENTS:
        raise ValueError(text)
    if values is not None:
        return np.resize(np.array(values, dtype), shape).copy()  # With an allocation of its own.
    if "int" in dtype:
        return np.array(rng.integers(2**32, size=shape)).astype(dtype)
    return np.array(rng.uniform(0.01, 1, shape)).astype(dtype)


def parse(data: bytes) -> Described | None:
    """None if the input describes no tensors, which is no business of the product."""
    rng = np.random.default_rng(0)
    try:
        fields = json.loads(data)
        fields["sizes"] = dict(fields["sizes"])
        with np.errstate(all="ignore"):
            tensors = {
                name: _tensor(text, fields["sizes"], fields["values"].get(name), rng)
                for name, text in fields["tensors"].items()
                if text is not None
            }
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None
    return Described(fields, tensors)


def seed(tensors: dict[str, str], sizes: dict[str, int], values: Any = None, **more: Any) -> bytes:
    return json.dumps({"tensors": tensors, "sizes": sizes, "values": values or {}} | more).encode()
