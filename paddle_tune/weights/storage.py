"""What holds a weight's tensors: NumPy here, or a framework in a subclass."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from paddle_tune.errors import InputError, excerpt

Array: TypeAlias = NDArray[Any]
# NumPy has neither of these dtypes, so the frameworks pass it their bits.
_E4M3 = "float8_e4m3fn"
BITS = {"bfloat16": "uint16", _E4M3: "int8"}


class Storage:
    name = "NumPy"
    tensor_types: tuple[Any, ...] = (np.ndarray,)

    def dtype_of(self, tensor: Any) -> str:
        return str(tensor.dtype.name)

    def device_of(self, tensor: Any) -> Any:
        return "cpu"

    def is_strided(self, tensor: Any) -> bool:
        return not tensor.flags.c_contiguous

    def is_tracing(self) -> bool:
        return False

    def bits(self, tensor: Any) -> Array:
        """The tensor on the host, perhaps in its own memory, and perhaps as `BITS`."""
        return np.asarray(tensor)

    def tensor(self, array: Array, device: Any = None) -> Any:
        """The array on a device, or on the default one."""
        return self.moved(array, device or "cpu")

    def adopted(self, array: Array, device: Any = None) -> Any:
        """As `tensor`, for a new array that nothing else holds, and whose memory it may keep."""
        return self.tensor(array, device)

    def moved(self, tensor: Any, device: Any) -> Any:
        if device != "cpu":
            raise InputError(
                f"a NumPy weight cannot move to {excerpt(device)}; "
                "use ops.QuantizedWeight.of(weight, device)"
            )
        return tensor

    def detached(self, tensor: Any) -> Any:
        """The same memory, as a tensor that is no parameter and needs no gradient."""
        return tensor

    def viewed(self, tensor: Any, dtype: str) -> Any:
        return tensor.view(dtype)

    def storable(self, tensor: Any) -> Any:
        """float8 as its bits, since neither framework can unpickle it."""
        return self.viewed(tensor, "int8") if self.dtype_of(tensor) == _E4M3 else tensor

    def restored(self, tensor: Any, dtype: str) -> Any:
        """Undoes `storable`, and what `paddle.save` does likewise, for a tensor of `dtype`."""
        is_bits = (self.dtype_of(tensor), dtype) == ("int8", _E4M3)
        return self.viewed(tensor, dtype) if is_bits else tensor

    def unpickled(self, value: Any) -> Any:
        """A tensor of a pickled weight, or None."""
        return value

    def array(self, name: str, value: Any) -> Array:
        """A tensor or an array as an array, with bfloat16 and float8 from ml_dtypes."""
        if isinstance(value, np.ndarray):
            return value
        if not isinstance(value, self.tensor_types):
            raise TypeError(f"{name} must be a {self.name} tensor, not {type(value).__name__}")
        return as_dtype(self.bits(value), self.dtype_of(value))

    def rounded_on_gpu(self, w: Any, packing: str, groupsize: int, method: str) -> list[Array]:
        """round_weight's elements and scales, if `w` is on a GPU and this framework can run it."""
        return []

    def packs_codes_on(self, device: Any) -> bool:
        """Whether it is a GPU on which this framework can run `packed_codes`."""
        return False

    def packed_codes(self, elements: Any, packing: str, device: Any) -> Any:
        """`elements` are an array, or `StoredWords`."""
        raise NotImplementedError

    def first_device(self, *values: Any) -> Any:
        """That of the first tensor. None, the default device, if there are only arrays."""
        tensors = (it for it in values if isinstance(it, self.tensor_types))
        return next(map(self.device_of, tensors), None)


def as_dtype(array: Array, dtype: str) -> Array:
    """Restores the dtype that a framework's .numpy() or NumPy's own files lose."""
    if dtype not in BITS:
        return array
    wanted = np.dtype(getattr(ml_dtypes, dtype))
    is_bits = array.dtype.name in (BITS[dtype], f"void{8 * wanted.itemsize}")
    return array.view(wanted) if is_bits else array


def of_one_dtype(arrays: list[Array]) -> list[Array]:
    if len({array.dtype for array in arrays}) == 1:
        return arrays
    return [array.astype(np.float32) for array in arrays]
