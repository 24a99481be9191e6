"""What the layers share: their buffers, and the way to and from a state dict."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from paddle_tune.checkpoint.tensors import Array
from paddle_tune.errors import excerpt
from paddle_tune.frontend.layers import state
from paddle_tune.frontend.layers.state import Settings, Slot
from paddle_tune.frontend.ops import Ops

_Layer = TypeVar("_Layer", bound="PackedLayer")


class PackedLayer:
    """Comes before the framework's layer class among the bases."""

    # What a framework supplies. Its loader calls `state.check_stored` before it loads anything.

    _library: ClassVar[Any]  # Such as paddle.
    _ops: ClassVar[Any]  # The module of its public ops,
    _shared: ClassVar[Ops[Any]]  # and what they are made from.

    def _register(self, name: str, array: Array | None, *, stored: bool = True) -> None:
        """Makes a buffer on the current device. The array may hold ml_dtypes."""
        raise NotImplementedError

    @staticmethod
    def _array(tensor: Any) -> Array:
        """A tensor's values, or for bfloat16 and float8 its bits as uint16 and int8."""
        raise NotImplementedError

    @staticmethod
    def _cast(tensor: Any, dtype: str) -> Any:
        raise NotImplementedError

    # What a kind of layer supplies.

    _ARGUMENTS: ClassVar[set[str]]  # Of its constructor.

    @classmethod
    def _checked(cls, **arguments: Any) -> Settings:
        """The constructor's arguments, with defaults for those left out."""
        raise NotImplementedError

    def _slots(self) -> dict[str, Slot | None]:
        raise NotImplementedError

    def _state_version(self) -> int:
        return state.VERSION

    @classmethod
    def _settings_in(cls, stored: Mapping[str, Array]) -> Settings:
        state.check_version(state.entry(stored, "layout_version"), state.VERSION)
        settings = state.decode(state.entry(stored, "settings"))
        if settings.keys() != cls._ARGUMENTS:
            raise ValueError(f"the state dict is not that of a {cls.__name__}")
        return settings

    # The rest is shared.

    def __init__(self, settings: Settings, arrays: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._settings = settings
        # These come first, so that a layer refuses a state dict before it loads any of it.
        self._register("layout_version", np.array([self._state_version()], np.int32))
        is_plain = self._state_version() == state.PLAIN_VERSION
        self._register("settings", None if is_plain else state.encode(settings))
        for name, slot in self._slots().items():
            if slot is None:
                array = None
            elif arrays is not None:
                array = state.checked_array(name, state.entry(arrays, name), slot)
            else:
                array = np.full(slot.shape, name.endswith(("x_scale", "quant_scale")), slot.dtype)
            self._register(name, array)
        self._add_constants()

    def _add_constants(self) -> None:
        if size := self._settings["hadamard_block_size"]:
            self._register("hadamard", _hadamard(size), stored=False)

    @classmethod
    def _of(cls: type[_Layer], arguments: Settings, arrays: Mapping[str, Any]) -> _Layer:
        """Unlike the constructor, it allocates nothing that would be replaced."""
        layer = cls.__new__(cls)
        PackedLayer.__init__(layer, cls._checked(**arguments), arrays)
        return layer

    @classmethod
    def from_state_dict(cls: type[_Layer], state_dict: Mapping[str, Any]) -> _Layer:
        """The layer that gave this state dict, or these `state_arrays` in any framework."""
        arrays = {name: cls._as_array(value) for name, value in state_dict.items()}
        return cls._of(cls._settings_in(arrays), arrays)

    def state_arrays(self) -> dict[str, Array]:
        """The state dict as NumPy arrays, where bfloat16 and float8 are those of ml_dtypes."""
        names = "layout_version", "settings", *self._slots()
        tensors = {name: tensor for name in names if (tensor := getattr(self, name)) is not None}
        return {
            name: state.as_dtype(self._array(tensor), self._shared.dtype_of(tensor))
            for name, tensor in tensors.items()
        }

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._settings.items())

    @classmethod
    def _as_array(cls, value: Any) -> Array:
        if isinstance(value, np.ndarray):
            return value
        return cls._array(cls._shared.checked.tensor("each of a state dict's values", value))

    @classmethod
    def _checked_format(
        cls,
        formats: tuple[str, ...],
        weight_format: str,
        groupsize: int,
        zero_points: bool,
        scale_dtype: Any,
        hadamard_block_size: int,
    ) -> Settings:
        checked = cls._shared.checked
        if weight_format not in formats:
            choices = " or ".join(formats)
            raise ValueError(f"weight_format must be {choices}, not {excerpt(weight_format)}")
        groupsize = checked.integer("groupsize", groupsize)
        zero_points = checked.flag("zero_points", zero_points)
        scale_dtype = checked.dtype_name("scale_dtype", scale_dtype, state.SCALE_DTYPES)
        if weight_format != "int4":
            if zero_points or groupsize not in (-1, 0, 32 if weight_format == "mxfp4" else 128):
                raise ValueError(f"{weight_format} weights take no groupsize and no zero_points")
            groupsize, scale_dtype = -1, "float32"
        size = checked.integer("hadamard_block_size", hadamard_block_size)
        if size < 0 or size & (size - 1):
            raise ValueError(f"hadamard_block_size is {size}, but must be a power of two, or 0")
        return {
            "weight_format": weight_format,
            "groupsize": groupsize or -1,
            "zero_points": zero_points,
            "scale_dtype": scale_dtype,
            "hadamard_block_size": size,
        }

    def _check_floating(self, x: Any) -> None:
        library = self._library
        if x.dtype not in (library.float16, library.bfloat16, library.float32):
            raise TypeError(f"x must be float16, bfloat16 or float32, not {x.dtype}")

    def _rotated(self, x: Any) -> Any:
        """float32 x, with each run of `hadamard_block_size` values multiplied by that matrix."""
        size = self._settings["hadamard_block_size"]
        runs = x.unflatten(-1, [x.shape[-1] // size, size])
        return (runs @ self.hadamard).flatten(-2)  # type: ignore[attr-defined]


def check_rotation(settings: Settings, name: str) -> None:
    if (size := settings["hadamard_block_size"]) and settings[name] % size:
        raise ValueError(f"hadamard_block_size={size} does not divide {name}={settings[name]}")


def _hadamard(size: int) -> Array:
    matrix: Array = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix
