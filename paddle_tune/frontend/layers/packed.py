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

    # What a framework supplies. Its loader calls `_before_load`, and then `_mark_filled`.

    _library: ClassVar[Any]  # Such as paddle.
    _ops: ClassVar[Any]  # The module of its public ops,
    _shared: ClassVar[Ops[Any]]  # and what they are made from.
    _loads_bits: ClassVar[bool]  # Whether its own files give float8 back as an int8 tensor.

    def _register(self, name: str, array: Array | None, *, stored: bool = True) -> None:
        """Makes a buffer on the current device. The array may hold ml_dtypes."""
        raise NotImplementedError

    @staticmethod
    def _array(tensor: Any) -> Array:
        """A tensor's values, or for bfloat16 and float8 its bits as uint16 and int8."""
        raise NotImplementedError

    @staticmethod
    def _is_zero(tensor: Any) -> bool:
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

    def __init__(
        self, arguments: Mapping[str, Any], arrays: Mapping[str, Any] | None = None
    ) -> None:
        """`arguments` may hold more than the constructor's, as its `locals()` do."""
        settings = self._checked(**{it: arguments[it] for it in self._ARGUMENTS & arguments.keys()})
        super().__init__()
        self._settings = settings
        self._blank = [] if arrays else [name for name, slot in self._slots().items() if slot]
        self._awaited: list[str] = []  # Left out by a load, though the layer needs them.
        self._register("layout_version", np.array([self._state_version()], np.int32))
        is_plain = self._state_version() == state.PLAIN_VERSION
        self._register("settings", None if is_plain else state.encode(settings))
        for name, slot in self._slots().items():
            if slot is None:
                if arrays is not None and arrays.get(name) is not None:
                    raise ValueError(f"the state dict has {name}, which its settings rule out")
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
        PackedLayer.__init__(layer, arguments, arrays)
        return layer

    @classmethod
    def from_state_dict(cls: type[_Layer], state_dict: Mapping[str, Any]) -> _Layer:
        """The layer that gave this state dict, or these `state_arrays` in any framework."""
        arrays = {name: cls._as_array(value) for name, value in state_dict.items()}
        return cls._of(cls._settings_in(arrays), arrays)

    def state_arrays(self) -> dict[str, Array]:
        """The state dict as NumPy arrays, where bfloat16 and float8 are those of ml_dtypes."""
        self._check_loaded()
        return {
            name: state.as_dtype(self._array(tensor), self._shared.dtype_of(tensor))
            for name, tensor in self._stored_tensors().items()
        }

    def _stored_tensors(self) -> dict[str, Any]:
        names = *state.MARKS, *self._slots()
        return {name: tensor for name in names if (tensor := getattr(self, name)) is not None}

    def _before_load(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        """Refuses what does not fit, which a framework would skip or cast.

        What is missing may yet come in another shard, so only a call refuses that.
        """
        ours, names = self._stored_tensors(), (*state.MARKS, *self._slots())
        given = {it: value for it in names if (value := state_dict.get(prefix + it)) is not None}
        for name, value in given.items():
            if name in state.MARKS:
                stored = self._as_array(value)
                state.check_stored(name, self._state_version(), self._settings, stored)
            elif name in ours:
                self._check_fit(prefix + name, value, ours[name])
            else:
                raise ValueError(
                    f"the state dict has {prefix}{name}, but this layer has none; {state.REMAKE}"
                )
        needed = [name for name in ours if name not in state.MARKS]
        if self._state_version() == state.PLAIN_VERSION:
            # 0.1.0 let a load leave any tensor as it was, and a bias at zero. Only weights or
            # scales that were never given make its answer wrong.
            unset = [it for it in self._blank if it != "bias" and it not in given]
            self._awaited = [name for name in unset if self._is_zero(ours[name])]
        elif not self._awaited and any(name in given for name in needed):
            self._awaited += [name for name in needed if name not in given]
        elif not self._awaited:
            scale = next(name for name in needed if name.endswith("scale"))
            if scale in self._blank and self._is_zero(ours[scale]):  # It was not written in place.
                self._awaited += [name for name in needed if name in self._blank]
        if "layout_version" in given and "settings" in ours.keys() - {*given, *self._awaited}:
            self._awaited.append("settings")

    def _check_fit(self, key: str, value: Any, ours: Any) -> None:
        dtype_of = self._shared.dtype_of
        wanted = Slot(list(ours.shape), dtype_of(ours))
        if isinstance(value, np.ndarray):
            dtype = state.as_dtype(value, wanted.dtype).dtype.name
        else:
            dtype = dtype_of(self._shared.checked.tensor(key, value))
            if self._loads_bits and (dtype, wanted.dtype) == ("int8", "float8_e4m3fn"):
                dtype = wanted.dtype
        if dtype != wanted.dtype:
            state.refuse_integer_zero_points(key, dtype)
            raise ValueError(f"{key} is {dtype}, but must be {wanted.dtype}; do not cast it")
        if list(value.shape) != wanted.shape:
            raise ValueError(
                f"{key} has shape {list(value.shape)}, but must be {wanted.shape}; it was saved "
                f"with other sizes or another groupsize, so {state.REMAKE}"
            )

    def _mark_filled(self, name: str) -> None:
        for names in self._blank, self._awaited:
            if name in names:
                names.remove(name)

    def _check_loaded(self) -> None:
        if self._awaited:
            raise ValueError(
                f"this {type(self).__name__} was loaded from a state dict that lacks its "
                f"{', '.join(self._awaited)}; check the keys' prefix and the layer's arguments, "
                "and load or assign the rest"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if "_awaited" in vars(self):
            self._mark_filled(name)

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

    def _check_floating(self, name: str, tensor: Any) -> None:
        library, dtype = self._library, self._shared.checked.tensor(name, tensor).dtype
        if dtype not in (library.float16, library.bfloat16, library.float32):
            raise TypeError(f"{name} must be float16, bfloat16 or float32, not {dtype}")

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
