"""A packed weight, with the format that it is in."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from paddle_tune import _core
from paddle_tune.errors import InputError, excerpt
from paddle_tune.weights import offsets
from paddle_tune.weights.format import SCALE_DTYPES, Format, Part, formats
from paddle_tune.weights.storage import Array, Storage, of_one_dtype
from paddle_tune.weights.stored_words import StoredWords
from paddle_tune.weights.tiles import TILE, refuse_flat_slice, share, tiled

_Weight = TypeVar("_Weight", bound="QuantizedWeight")
PARTS = ("codes", "scale", "group_scales", "zero_points")


class Unpacked(NamedTuple):
    """w[k,n] = (element[n,k] - zero_points[n,g]) * scales[n,g] * channel_scale[n]."""

    elements: Array  # uint8 [...,N,K*bits/8], low bits first. Integers count from their least.
    scales: Array
    zero_points: Array | None
    channel_scale: Array | None


class QuantizedWeight:
    """One matrix (K, N), or a stack of experts (E, K, N), packed for the kernels.

    It is no tensor, and cannot be indexed: cut it with `shard`. This class holds NumPy arrays, and
    each framework's `ops.QuantizedWeight` its tensors. The constructor copies nothing.
    """

    _storage: ClassVar[Storage] = Storage()

    def __init__(
        self,
        format: Format,
        codes: Any,
        scale: Any,
        group_scales: Any = None,
        zero_points: Any = None,
    ) -> None:
        self.format, self.codes, self.scale = format, codes, scale
        self.group_scales, self.zero_points = group_scales, zero_points
        if not self._storage.is_tracing():  # Then the op checks, when it runs.
            self._check()

    def _check(self) -> None:
        if not isinstance(self.format, Format):
            raise TypeError(f"format must be a Format, not {excerpt(self.format)}; use Format.of")
        storage, tensors = self._storage, self.tensors
        for name in {*PARTS[:2], *tensors}:
            if not isinstance(it := tensors.get(name), storage.tensor_types):
                raise TypeError(f"{name} must be a {storage.name} tensor, not {type(it).__name__}")
        refuse_flat_slice("codes", self.codes, storage)
        self.codes = tiled(self.codes, self.format.packing)
        dtype = storage.dtype_of(self.scale)
        parts = self.format.parts(self.shape, dtype if dtype in SCALE_DTYPES else "float32")
        self.codes = tensors["codes"] = storage.restored(self.codes, parts["codes"].dtype)
        for name in PARTS:
            it = tensors.get(name)
            found = None if it is None else Part(tuple(it.shape), storage.dtype_of(it))
            if found != parts.get(name):
                raise InputError(
                    f"{name} is {found}, but must be {parts.get(name)} in a weight {self.shape} "
                    f"of {self.format}"
                )
            if it is not None and str(device := storage.device_of(it)) != str(self.device):
                raise InputError(f"{name} is on {device}, but the codes are on {self.device}")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(_core.PACKINGS[self.format.packing].shape_of(tuple(self.codes.shape)))

    @property
    def weight_format(self) -> str:
        return self.format.weight_format

    @property
    def input_format(self) -> str:
        return self.format.input_format

    @property
    def groupsize(self) -> int:
        return self.format.groupsize

    @property
    def device(self) -> Any:
        return self._storage.device_of(self.codes)

    @property
    def tensors(self) -> dict[str, Any]:
        """The constructor's arguments after `format`."""
        return {name: it for name in PARTS if (it := getattr(self, name)) is not None}

    @classmethod
    def quantize(
        cls: type[_Weight],
        w: Any,
        weight_format: str = "int4",
        *,
        groupsize: int | None = None,
        input_format: str | None = None,
        method: str = "mse",
    ) -> _Weight:
        """Float weights [K,N] or [E,K,N], quantised and packed. The result is on their device.

        None is the format's usual groupsize, and 16-bit activations if it has them. The method
        "absmax" fits each scale to the largest weight, and "mse" searches for the least error.
        """
        format = Format.of(weight_format, input_format, groupsize)
        if method not in ("absmax", "mse"):
            raise InputError(f"method must be absmax or mse, not {excerpt(method)}")
        settings = format.packing, format.groupsize
        device = cls._storage.first_device(w)
        if plain := cls._storage.rounded_on_gpu(w, *settings, method):
            return cls._packing(format, [*plain, None, None], device, True)()
        arrays = _run("quantize_weight", cls._storage.array("w", w), *settings, method)
        return cls._of_arrays(format, arrays, device)

    @classmethod
    def pack(
        cls: type[_Weight],
        elements: Any,
        scales: Any,
        zero_points: Any = None,
        channel_scale: Any = None,
        *,
        weight_format: str,
        groupsize: int | None = None,
        input_format: str | None = None,
        round_small_groups: bool = False,
        device: Any = None,
    ) -> _Weight:
        """Weights that are quantised already, channels first, as `unpack` gives them.

        Elements may also be int32 words, int8 with one signed integer each, or float8_e4m3fn.
        """
        format = Format.of(weight_format, input_format, groupsize, zero_points is not None)
        given = elements, scales, zero_points, channel_scale
        plain = [
            None if it is None else cls._storage.array(name, it)
            for name, it in zip(Unpacked._fields, given, strict=True)
        ]
        if np.asarray(plain[1]).dtype == np.uint8 and format.weight_format != "mxfp4":
            raise TypeError(
                f"scales is uint8, which stands for MXFP4's exponents, but the weight is {format}; "
                "if these are the bits of float8_e4m3fn, view them as that"
            )
        device = cls._storage.first_device(*given) if device is None else device
        return cls._packing_unpacked(format, plain, device, round_small_groups)()

    @classmethod
    def of(cls: type[_Weight], weight: "QuantizedWeight", device: Any = None) -> _Weight:
        """Any kind of QuantizedWeight as this kind, on `device` if one is given."""
        if not isinstance(weight, QuantizedWeight):
            raise TypeError(f"the weight must be a QuantizedWeight, not {type(weight).__name__}")
        if type(weight) is cls:
            return weight if device is None else weight.to(device)
        tensors = (it if it is None else cls._storage.tensor(it, device) for it in weight._arrays())
        return cls(weight.format, *tensors)

    @classmethod
    def stack(cls: type[_Weight], weights: Iterable["QuantizedWeight"]) -> _Weight:
        """Matrices of one format and shape as a stack of experts."""
        first, *_ = weights = _alike("stacked", weights, slice(None))
        if len(first.shape) != 2:
            raise InputError(f"{first} is a stack already")
        arrays = _joined([it._arrays() for it in weights], np.stack)
        return cls._of_arrays(first.format, arrays, cls._storage.first_device(first.codes))

    @classmethod
    def concat(cls: type[_Weight], weights: Iterable["QuantizedWeight"]) -> _Weight:
        """Weights that share their input, joined along N."""
        first, *_ = weights = _alike("joined along N", weights, slice(-1))
        join = partial(np.concatenate, axis=len(first.shape) - 2)
        plain = _joined([it._plain() for it in weights], join)
        return cls._packed(first.format, plain, cls._storage.first_device(first.codes))

    def to(self: _Weight, device: Any) -> _Weight:
        moved = {name: self._storage.moved(it, device) for name, it in self.tensors.items()}
        return type(self)(self.format, **moved)

    def dequantize(self) -> Any:
        """The float32 weights that it stands for."""
        (values,) = _run("dequantize_weight", *self._arrays(), self.format.packing, self.groupsize)
        assert values is not None
        return self._storage.tensor(values, self.device)

    def unpack(self) -> Unpacked:
        """The arguments of `pack`, as NumPy arrays."""
        plain = self._plain()
        if not self.format.has_float_offsets or plain.zero_points is None:
            return plain
        return plain._replace(zero_points=offsets.to_zero_points(plain.scales, plain.zero_points))

    def _plain(self) -> Unpacked:
        """As `unpack`, but with any float offsets in place of the zero points."""
        plain: list[Any] = _run(
            "unpack_weight", *self._arrays(), self.format.packing, self.groupsize
        )
        return Unpacked(*plain)

    def repack(self: _Weight, input_format: str) -> _Weight:
        """The same weights, packed for other activations."""
        format = Format.of(
            self.weight_format, input_format, self.groupsize, self.format.zero_points
        )
        return self if format == self.format else self._packed(format, self.unpack(), self.device)

    def shard(self: _Weight, split: str, parts: int, index: int) -> _Weight:
        """Part `index` of `parts` equal parts along "n" or "k".

        Where that cuts scale groups, the result has smaller ones, with the same weights.
        """
        *_, k, n = self.shape
        sizes = [
            it.groupsize
            for it in formats()
            if it.packing == self.format.packing and it.groupsize > 0
        ]
        least = min(sizes) if split == "k" and self.groupsize > 0 else TILE
        part = share(split, parts, index, k, n, least)
        plain, format = self._plain(), self.format
        if split == "n":
            rows = (*[slice(None)] * (len(self.shape) - 2), part)
            return self._packed(format, [_cut(it, rows) for it in plain], self.device)
        bits = 8 * plain.elements.shape[-1] // k
        elements = plain.elements[..., part.start * bits // 8 : part.stop * bits // 8]
        groups = [plain.scales, plain.zero_points]
        if self.groupsize > 0 and parts > 1:
            size = math.gcd(self.groupsize, k // parts)
            format = Format.of(self.weight_format, self.input_format, size, format.zero_points)
            sources = np.arange(part.start, part.stop, size) // self.groupsize
            groups = [_cut(it, (..., sources)) for it in groups]
        return self._packed(format, [elements, *groups, plain.channel_scale], self.device)

    @classmethod
    def _packed(cls: type[_Weight], format: Format, plain: Sequence[Any], device: Any) -> _Weight:
        return cls._packing(format, plain, device)()

    @classmethod
    def _packing_unpacked(
        cls: type[_Weight], format: Format, plain: list[Any], device: Any, round_small_groups: bool
    ) -> Callable[[], _Weight]:
        """As `_packing`, from the arrays of `Unpacked`."""
        if format.has_float_offsets and plain[2] is not None:
            plain[1:3] = offsets.from_zero_points(plain[1], plain[2])
        return cls._packing(format, plain, device, round_small_groups)

    @classmethod
    def _packing(
        cls: type[_Weight],
        format: Format,
        plain: Sequence[Any],
        device: Any,
        round_small_groups: bool = False,
    ) -> Callable[[], _Weight]:
        """Does the host's part of packing, and returns a function that does the device's."""
        storage, elements = cls._storage, plain[0]
        arguments = *plain[1:], format.packing, format.groupsize, round_small_groups
        is_apart = _core.PACKINGS[format.packing].packs_codes_apart and storage.packs_codes_on(
            device
        )
        if not is_apart or elements.dtype == np.int8:  # Signed integers must be checked and moved.
            arrays = _run("pack_weight", np.asarray(elements), *arguments)
            return partial(cls._of_arrays, format, arrays, device)
        if is_stored := isinstance(elements, StoredWords):
            elements.read_pages()
        _, *scales = _run(
            "pack_scales", elements.shape_only() if is_stored else elements, *arguments
        )
        return lambda: cls(
            format,
            storage.packed_codes(elements, format.packing, device),
            *(it if it is None else storage.adopted(it, device) for it in scales),
        )

    @classmethod
    def _of_arrays(
        cls: type[_Weight], format: Format, arrays: Sequence[Array | None], device: Any
    ) -> _Weight:
        """The arrays must be new, as the weight may keep their memory."""
        return cls(
            format, *(it if it is None else cls._storage.adopted(it, device) for it in arrays)
        )

    def _arrays(self) -> list[Array | None]:
        found = {name: self._storage.array(name, it) for name, it in self.tensors.items()}
        return [np.ascontiguousarray(found[it]) if it in found else None for it in PARTS]

    def __getstate__(self) -> dict[str, Any]:
        version = _core.PACKINGS[self.format.packing].version
        return vars(self) | {"version": version, "codes": self._storage.storable(self.codes)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        packing = _core.PACKINGS.get(state["format"].packing)
        if packing is None or packing.version != state["version"]:
            raise InputError(
                f"this weight is in version {state['version']} of the packing "
                f"{state['format'].packing}, which this paddle_tune cannot read; upgrade it"
            )
        self.format = state["format"]
        vars(self).update({name: self._storage.unpickled(state[name]) for name in PARTS})
        self.codes = self._storage.restored(
            self.codes, self.format.parts(self.shape)["codes"].dtype
        )

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.shape} of {self.format})"


def _run(op: str, *arguments: Any) -> list[Array | None]:
    try:
        outputs = _core.OPS[op].apply(arguments, np.empty)
    except ValueError as error:
        raise InputError(str(error)) from None  # So that a loader puts the layer's name before it.
    return [None if it.shape == (0,) else it for it in outputs]


def _cut(array: Array | None, index: tuple[Any, ...]) -> Array | None:
    return None if array is None else array[index]


def _alike(verb: str, given: Iterable[QuantizedWeight], sizes: slice) -> list[QuantizedWeight]:
    weights = list(given)
    if not weights or not all(isinstance(it, QuantizedWeight) for it in weights):
        raise TypeError(f"what is {verb} must be one or more QuantizedWeight")
    for it in weights:
        if (it.format, it.shape[sizes]) != (weights[0].format, weights[0].shape[sizes]):
            raise InputError(f"{weights[0]} and {it} cannot be {verb}")
    return weights


def _joined(weights: Sequence[Sequence[Any]], join: Any) -> list[Array | None]:
    """Each part of several weights as one array. Scales of several dtypes become float32."""
    parts = zip(*weights, strict=True)
    return [None if each[0] is None else join(of_one_dtype(list(each))) for each in parts]
