"""The dtypes of operands, in NumPy."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

E4M3 = "float8_e4m3fn"
DTYPES: dict[str, np.dtype[Any]] = {
    E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    **{name: np.dtype(name) for name in ("int8", "int32", "float16", "float32")},
}
ERROR_BOUNDS = {"bfloat16": 3e-3, "float16": 1e-3}

_E4M3_VALUES = np.arange(256, dtype=np.uint8).view(DTYPES[E4M3]).astype(np.float64)


def widen_e4m3(values: NDArray[Any]) -> NDArray[np.float64]:
    """A table is several times faster than `astype`."""
    return _E4M3_VALUES.take(values.view(np.uint8))
