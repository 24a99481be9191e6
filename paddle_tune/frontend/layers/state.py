"""What a state dict holds. Users store it, so a version never changes.

Version 1 is a W4A8Linear of int4 with float16 scales, and nothing else but a bias. Version 2 adds
`settings`: the constructor's arguments as JSON, padded with spaces. Both hold weights in the first
packed layouts.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from paddle_tune import _core
from paddle_tune.checkpoint import Weights
from paddle_tune.checkpoint.scheme import FP8_BLOCK
from paddle_tune.checkpoint.tensors import Array
from paddle_tune.errors import InputError, excerpt

Settings: TypeAlias = dict[str, Any]
PLAIN_VERSION, VERSION = 1, 2
MARKS = ("layout_version", "settings")  # The entries that are no operands.
REMAKE = "make the layer with from_state_dict"
SCALE_DTYPES = ("float16", "bfloat16", "float32")
_SETTINGS_BYTES = 512  # Fixed, since the frameworks load only a tensor of the same size.
_BITS = {"bfloat16": "uint16", "float8_e4m3fn": "int8"}  # As Paddle gives them to NumPy.
_MXFP4_ROW = 64  # Values of K that a row of table offsets covers.


class Slot(NamedTuple):
    shape: list[int]
    dtype: str


def weight_slots(settings: Settings, n: int, k: int, *stack: int) -> dict[str, Slot | None]:
    """The tensors of one GEMM, where None is one that these settings lack."""
    form, groupsize = settings["weight_format"], settings["groupsize"]
    weight = Slot([*stack, n // 2, k], "int8")
    groups = [-(-k // groupsize)] if groupsize > 0 else []
    scale, tables = Slot([*stack, *groups, n], settings["scale_dtype"]), None
    if form == "mxfp4":
        tables = Slot([*stack, -(-k // _MXFP4_ROW), n, 2], "uint8")
    elif form == "fp8_block":
        weight = Slot([*stack, n, k], "float8_e4m3fn")
        scale = Slot([*stack, -(-n // FP8_BLOCK), -(-k // FP8_BLOCK)], "float32")
    return {
        "weight": weight,
        "scale": scale,
        "table_offsets": tables,
        "zero_points": scale if settings["zero_points"] else None,
        "bias": Slot([*stack, n], "float32") if settings["bias"] else None,
    }


def format_of(weights: Weights) -> Settings:
    """The constructor's arguments for what a checkpoint's reader gave."""
    variant = weights.variant
    if variant.format != "int4":
        return {"weight_format": variant.format}
    scale_dtype = weights.scale.dtype.name
    return {
        "groupsize": variant.groupsize,
        "zero_points": variant.zero_points,
        "scale_dtype": scale_dtype,
    }


def packed_arrays(weights: Weights, round_small_groups: bool) -> dict[str, Array | None]:
    """A reader's result, under the names of `weight_slots`."""
    arrays = {
        "weight": weights.weight,
        "scale": weights.scale,
        "zero_points": weights.zero_points,
        "bias": None if weights.bias is None else weights.bias.astype(np.float32),
    }
    if weights.variant.format == "mxfp4":
        stored = weights.weight, weights.scale, round_small_groups
        try:
            packed = _core.OPS["pack_mxfp4"].apply(stored, np.empty)
        except ValueError as error:
            raise InputError(str(error)) from None  # So that the layer's name is put before it.
        arrays |= zip(("weight", "table_offsets", "scale"), packed, strict=True)
    return arrays


def encode(settings: Settings) -> Array:
    text = json.dumps(settings).ljust(_SETTINGS_BYTES)
    return np.array(bytearray(text, "ascii"), np.uint8)


def decode(stored: Array) -> Settings:
    try:
        return dict(json.loads(stored.tobytes()))
    except (TypeError, ValueError):
        raise ValueError("the state dict's settings are damaged; save the layer again") from None


def check_version(stored: Array, *readable: int) -> int:
    if stored.size != 1:
        raise ValueError("the state dict's layout_version is damaged; save the layer again")
    version = int(stored.item())
    if version in readable:
        return version
    if version in (PLAIN_VERSION, VERSION):
        remedy = f"it was saved with other arguments, so {REMAKE}"
    else:
        remedy = "upgrade paddle_tune, or convert the original model again"
    raise ValueError(
        f"the state dict is in layout {version}, and this layer reads layout {readable[-1]}; "
        + remedy
    )


def check_stored(name: str, version: int, settings: Settings, stored: Any) -> None:
    """Refuses the `layout_version` or `settings` of a layer that was made with other arguments."""
    if name == "layout_version":
        check_version(np.asarray(stored), version)
    else:
        _check_settings(decode(np.asarray(stored)), decode(encode(settings)))


def _check_settings(theirs: Settings, ours: Settings) -> None:
    for name in ours | theirs:
        if theirs.get(name) != ours.get(name):
            raise ValueError(
                f"the state dict has {name}={excerpt(theirs.get(name))}, but this layer has "
                f"{excerpt(ours.get(name))}; {REMAKE}"
            )


def entry(state: Mapping[str, Any], name: str) -> Any:
    if name not in state:
        raise ValueError(f"the state dict has no {name}; give one layer's, with no prefix")
    return state[name]


def as_dtype(array: Array, dtype: str) -> Array:
    """Restores the dtype that Paddle's .numpy() or NumPy's own files lose."""
    if dtype not in _BITS:
        return array
    wanted = np.dtype(getattr(ml_dtypes, dtype))
    is_bits = array.dtype.name in (_BITS[dtype], f"void{8 * wanted.itemsize}")
    return array.view(wanted) if is_bits else array


def refuse_integer_zero_points(name: str, dtype: str) -> None:
    if name.endswith("zero_points") and "int" in dtype:
        raise TypeError(
            f"{name} is {dtype}, but must be a float offset like scale; for weights "
            "(q - z) * scale store -z * scale, or (8 - z) * scale if z runs from 0 to 15"
        )


def checked_array(name: str, array: Array, slot: Slot) -> Array:
    array = as_dtype(array, slot.dtype)
    refuse_integer_zero_points(name, array.dtype.name)
    if Slot(list(array.shape), array.dtype.name) != slot:
        raise ValueError(
            f"{name} is {array.dtype.name} {list(array.shape)}, "
            f"but must be {slot.dtype} {slot.shape}"
        )
    return array
