"""What the layers share: their settings, and the tensors that follow from those."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from paddle_tune.frontend.gemm import Operand
from paddle_tune.frontend.hadamard import hadamard
from paddle_tune.frontend.layers import state
from paddle_tune.frontend.layers.state import Settings
from paddle_tune.frontend.ops import Ops
from paddle_tune.weights import Format, QuantizedWeight
from paddle_tune.weights.format import SCALE_DTYPES, Part
from paddle_tune.weights.quantized import PARTS
from paddle_tune.weights.storage import Storage, as_dtype
from paddle_tune.weights.tiles import refuse_flat_slice, tiled

_Layer = TypeVar("_Layer", bound="PackedLayer")
FORMAT = ("weight_format", "input_format", "groupsize", "zero_points")
# Of each GEMM. `table_offsets` is the group_scales of MXFP4 for fp8 x.
_NAMES = ("weight", "scale", "group_scales", "table_offsets", "zero_points", "bias")


class PackedLayer:
    """Comes before the framework's layer class among the bases."""

    # What a framework supplies.

    _library: ClassVar[Any]  # Such as paddle.
    _shared: ClassVar[Ops[Any]]

    register_buffer: Any
    settings: Any
    hadamard: Any

    @staticmethod
    def _cast(tensor: Any, dtype: str) -> Any:
        raise NotImplementedError

    @staticmethod
    def _take(tensor: Any, columns: Any) -> Any:
        """tensor[..., columns], where each row of a matrix may have its own columns."""
        raise NotImplementedError

    @staticmethod
    def _shaped_like(tensor: Any, other: Any) -> Any:
        return tensor.reshape(other.shape)

    # What a kind of layer supplies.

    _SIZES: ClassVar[tuple[str, ...]]  # The constructor's positional arguments,
    _DEFAULTS: ClassVar[Settings]  # and the others.
    _SIZE_OF_X: ClassVar[str]
    _ROTATED: ClassVar[str]  # The size that a Hadamard step runs along.
    _ONLY_FP8: ClassVar[bool] = False

    @classmethod
    def _check_own(cls, settings: Settings) -> None:
        """Checks the settings that only this kind has, and replaces them by plain values."""
        raise NotImplementedError

    @staticmethod
    def _gemms(settings: Settings) -> dict[str, tuple[Format, tuple[int, ...]]]:
        """Each weight's format and shape, by the prefix of its tensors' names."""
        raise NotImplementedError

    @staticmethod
    def _other_slots(settings: Settings) -> dict[str, Part | None]:
        raise NotImplementedError

    # The rest is shared.

    def __init__(
        self,
        arguments: Mapping[str, Any],
        tensors: Mapping[str, Any] | None = None,
        device: Any = None,
    ) -> None:
        """`arguments` may hold more than the constructor's, as its `locals()` do."""
        given = {it: arguments[it] for it in (*self._SIZES, *self._DEFAULTS) if it in arguments}
        settings = self._checked(given)
        super().__init__()
        # A load may set these: the first never changes a result, and the second was left open.
        self._open = ("scale_dtype", *["groupsize"] * (given.get("groupsize") is None))
        # The tensors that were never given (True), or that a load left out (False).
        self._missing: dict[str, bool] = {}
        self._configure(settings, device)
        for name, slot in self._slots(settings).items():
            if tensors is None or slot is None:
                if tensors is not None and tensors.get(name) is not None:
                    raise ValueError(f"the state dict has {name}, which its settings rule out")
                self._clear(name, slot, device)
            else:
                value = state.entry(tensors, name)
                self._put(name, self._fitted(name, name, value, settings, device))

    @classmethod
    def _of(
        cls: type[_Layer], arguments: Settings, tensors: Mapping[str, Any], device: Any
    ) -> _Layer:
        """Unlike the constructor, it allocates nothing that would be replaced."""
        layer = cls.__new__(cls)
        PackedLayer.__init__(layer, arguments, tensors, device)
        return layer

    @classmethod
    def _checked(cls, arguments: Settings) -> Settings:
        """The constructor's arguments as plain values, with defaults for those left out."""
        checked = cls._shared.checked
        if cls._ONLY_FP8:
            if (input_format := arguments.get("input_format")) not in (None, "fp8"):
                raise ValueError(
                    f"input_format is {input_format!r}, but a {cls.__name__} has fp8; "
                    f"use {cls.__name__.replace('W4A8', 'Quantized')}"
                )
            arguments = state.for_fp8(arguments)
        settings = {name: arguments[name] for name in cls._SIZES} | cls._DEFAULTS | arguments
        for name, default in (dict.fromkeys(cls._SIZES, 1) | cls._DEFAULTS).items():
            if isinstance(default, bool):
                settings[name] = checked.flag(name, settings[name])
            elif isinstance(default, int):
                settings[name] = checked.integer(name, settings[name])
                if settings[name] < default:
                    raise ValueError(f"{name} is {settings[name]}, but must be at least {default}")
        format = Format.of(*(settings[name] for name in FORMAT))
        settings |= {name: getattr(format, name) for name in FORMAT}
        cls._check_own(settings)
        gemms = cls._gemms(settings).values()
        for format, shape in gemms:
            if reason := format.why_unsupported(shape):
                sizes = ", ".join(f"{name}={settings[name]}" for name in cls._SIZES)
                raise ValueError(f"no {cls.__name__} of {format} has {sizes}: {reason}")
        dtype = checked.dtype_name("scale_dtype", settings["scale_dtype"], SCALE_DTYPES)
        is_free = any(format.has_free_scale_dtype for format, _ in gemms)
        settings["scale_dtype"] = dtype if is_free else "float32"
        size, rotated = settings["hadamard_block_size"], cls._ROTATED
        if size & (size - 1):
            raise ValueError(f"hadamard_block_size is {size}, but must be a power of two, or 0")
        if size and settings[rotated] % size:
            raise ValueError(
                f"hadamard_block_size={size} does not divide {rotated}={settings[rotated]}"
            )
        return settings

    @classmethod
    def _input_format(cls, asked: str | None) -> str | None:
        return "fp8" if cls._ONLY_FP8 and asked is None else asked

    @classmethod
    def _slots(cls, settings: Settings) -> dict[str, Part | None]:
        """Every tensor that this kind of layer can have. None is one that these settings lack."""
        slots: dict[str, Part | None] = {}
        for prefix, (format, shape) in cls._gemms(settings).items():
            parts = format.parts(shape, settings["scale_dtype"])
            slots |= dict.fromkeys(prefix + name for name in _NAMES)
            slots |= {tensor_name(prefix, format, name): part for name, part in parts.items()}
            if settings["bias"]:
                slots[prefix + "bias"] = Part((*shape[:-2], shape[-1]), "float32")
        return slots | cls._other_slots(settings)

    def _configure(self, settings: Settings, device: Any) -> None:
        self._settings, self._operands = settings, {}
        self._tensor_names = tuple(self._slots(settings))
        for name in *self._SIZES, *FORMAT[:3]:
            setattr(self, name, settings[name])
        for prefix, (format, shape) in self._gemms(settings).items():
            parts = format.parts(shape)
            names = tuple(tensor_name(prefix, format, it) if it in parts else "" for it in PARTS)
            self._operands[prefix] = names, (format.packing, format.groupsize)
        self._add_constants(device)

    def _add_constants(self, device: Any) -> None:
        tensor = self._shared.storage.tensor
        for name, array in state.marks(self._settings).items():
            self._register(name, tensor(array, device))
        if size := self._settings["hadamard_block_size"]:
            self._register("hadamard", tensor(hadamard(size), device), stored=False)

    def _register(self, name: str, tensor: Any, *, stored: bool = True) -> None:
        """None becomes a plain attribute, since torch.export fails on such a buffer."""
        if tensor is not None:
            vars(self).pop(name, None)
            self.register_buffer(name, tensor, stored)
            return
        if hasattr(self, name):
            delattr(self, name)
        vars(self)[name] = None

    def _put(self, name: str, tensor: Any) -> None:
        self._register(name, tensor)
        self._mark_given(name, tensor)

    def _mark_given(self, name: str, tensor: Any) -> None:
        """A new layer's state dict holds NaN, and fills nothing."""
        storage = self._shared.storage
        self._missing.pop(name, None)
        is_float = storage.dtype_of(tensor) in SCALE_DTYPES
        if is_float and not storage.is_tracing() and self._is_blank(tensor):
            self._missing[name] = True

    def _clear(self, name: str, slot: Part | None, device: Any) -> None:
        """Floats become NaN, so that even a program that was traced too early gives no number."""
        if slot is None:
            self._register(name, None)
            self._missing.pop(name, None)
            return
        array = np.zeros(slot.shape, slot.dtype)
        if slot.dtype in SCALE_DTYPES:
            array.fill(np.nan)
        self._register(name, self._shared.storage.tensor(array, device))
        self._missing[name] = True

    def _fitted(self, key: str, name: str, value: Any, settings: Settings, device: Any) -> Any:
        """A tensor or an array as the tensor `name`, which errors call `key`."""
        storage, slot = self._shared.storage, self._slots(settings)[name]
        if slot is None:
            raise ValueError(f"there is a {key}, but this layer has none; {state.REMAKE}")
        if isinstance(value, np.ndarray):
            value = as_dtype(value, slot.dtype)
            dtype = value.dtype.name
        else:
            value = storage.restored(self._shared.checked.tensor(key, value), slot.dtype)
            dtype = storage.dtype_of(value)
        if dtype != slot.dtype:
            if name.endswith("zero_points") and "int" in dtype and "float" in slot.dtype:
                raise TypeError(
                    f"{key} is {dtype}, but must be a float offset like scale; for weights "
                    "(q - z) * scale store -z * scale, or (8 - z) * scale if z runs from 0 to 15"
                )
            raise ValueError(f"{key} is {dtype}, but must be {slot.dtype}; do not cast it")
        shape = list(value.shape)
        if name.endswith("weight"):
            refuse_flat_slice(key, value, Storage() if isinstance(value, np.ndarray) else storage)
            value = tiled(value, self._gemms(settings)[name.removesuffix("weight")][0].packing)
        if tuple(value.shape) != slot.shape:
            raise ValueError(
                f"{key} has shape {shape}, but must be {list(slot.shape)}; it was made with "
                f"other sizes, another format or another groupsize, so {state.REMAKE}"
            )
        if name.endswith("columns") and not getattr(value, "is_meta", False):
            size = settings["padded_n" if name == "output_columns" else self._SIZE_OF_X]
            columns = storage.array(key, value)
            if (outside := columns[(columns < 0) | (columns >= size)]).size:
                raise ValueError(f"{key} holds {outside[0]}, but must be from 0 to {size - 1}")
        return storage.tensor(value, device) if isinstance(value, np.ndarray) else value

    @property
    def _device(self) -> Any:
        return self._shared.storage.device_of(self.settings)

    def _operand(self, prefix: str) -> Operand:
        (codes, scale, groups, zeros), packing = self._operands[prefix]
        group_scales = getattr(self, groups) if groups else None
        zero_points = getattr(self, zeros) if zeros else None
        return (getattr(self, codes), getattr(self, scale), group_scales, zero_points), packing

    def _weight(self, prefix: str) -> QuantizedWeight:
        self._check_complete()
        format, _ = self._gemms(self._settings)[prefix]
        return self._shared.weight_type(format, *self._operand(prefix)[0])

    def _check_complete(self) -> None:
        """A blank tensor may have been written in place, which only its values tell."""
        storage, remedy = self._shared.storage, "check the keys' prefix and the layer's arguments"
        if storage.is_tracing():
            remedy = "if they were written in place, call the layer once before it is traced"
        elif filled := [
            name
            for name, was_blank in self._missing.items()
            if was_blank and not self._is_blank(getattr(self, name))
        ]:
            # Whatever wrote those may have written another layer's settings too.
            stated = state.decode(storage.array("settings", self.settings))
            state.check_same(self._checked(stated), self._settings)
            self._missing = {name: it for name, it in self._missing.items() if name not in filled}
        if self._missing:
            raise ValueError(
                f"this {type(self).__name__} lacks its {', '.join(self._missing)}; "
                f"load or assign the rest, and {remedy}"
            )

    def _is_blank(self, tensor: Any) -> bool:
        storage = self._shared.storage
        if tensor is None or str(storage.device_of(tensor)) == "meta":
            return True
        if storage.dtype_of(tensor) in SCALE_DTYPES:
            return bool(tensor.isnan().any())
        return not storage.bits(tensor).any()

    def extra_repr(self) -> str:
        shown = (*self._SIZES, *FORMAT[:3], "bias", "activation")
        return ", ".join(
            f"{name}={value}"
            for name, value in self._settings.items()
            if name in shown or (value and (name, value) != ("scale_dtype", "float32"))
        )

    def _check_floating(self, name: str, tensor: Any) -> None:
        library, dtype = self._library, self._shared.checked.tensor(name, tensor).dtype
        if dtype not in (library.float16, library.bfloat16, library.float32):
            raise TypeError(f"{name} must be float16, bfloat16 or float32, not {dtype}")

    def _rotated(self, x: Any) -> Any:
        """float32 x, with each run of `hadamard_block_size` values multiplied by that matrix."""
        size = self._settings["hadamard_block_size"]
        runs = x.unflatten(-1, [x.shape[-1] // size, size])
        return (runs @ self.hadamard).flatten(-2)


def tensor_name(prefix: str, format: Format, part: str) -> str:
    """What a layer calls a part of its weight."""
    if part == "group_scales" and format.has_table_offsets:
        return prefix + "table_offsets"
    return prefix + ("weight" if part == "codes" else part)
