"""The routed experts of a mixture-of-experts layer."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np

from paddle_tune.checkpoint import Checkpoint
from paddle_tune.checkpoint.experts import read_share
from paddle_tune.checkpoint.folder import naming
from paddle_tune.errors import InputError
from paddle_tune.frontend.activations import (
    PLAIN_SWIGLU,
    Activation,
    Geglu,
    Swiglu,
    activated,
    attributes_of,
)
from paddle_tune.frontend.gemm import Rows
from paddle_tune.frontend.layers.checkpoints import packing
from paddle_tune.frontend.layers.loading import LoadingLayer
from paddle_tune.frontend.layers.packed import FORMAT
from paddle_tune.frontend.layers.state import Settings
from paddle_tune.store.files import StrPath
from paddle_tune.weights import Format, QuantizedWeight
from paddle_tune.weights.format import Part

_Layer = TypeVar("_Layer", bound="MoeLayer")
_GEGLUS = {"gelu": Geglu(), "gelu_tanh": Geglu("tanh")}
_UP_OFFSETS = {"swiglu": 0.0, "swigluoai": 1.0}
_MOST_CHOICES = 64  # Of a token, as in `ops.moe`.


class MoeLayer(LoadingLayer):
    num_experts: int
    hidden_size: int
    intermediate_size: int
    weight_format: str
    input_format: str
    groupsize: int
    gate_up_bias: Any
    down_bias: Any
    gate_up_pre_quant_scale: Any
    down_pre_quant_scale: Any
    gate_up_input_columns: Any
    expert_ids: Any

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        weight_format: str = "int4",
        input_format: str | None = None,
        groupsize: int | None = None,
        zero_points: bool = False,
        scale_dtype: Any = "float16",
        bias: bool = False,
        activation: Activation = PLAIN_SWIGLU,
        first_expert: int = 0,
        pre_quant_scale: bool = False,
        hadamard_block_size: int = 0,
        gathered_k: int = 0,
        down_format: tuple[str, str, int, bool] | None = None,
    ) -> None:
        super().__init__(locals())

    _SIZES = ("num_experts", "hidden_size", "intermediate_size")
    _DEFAULTS: ClassVar[Any] = __init__.__kwdefaults__
    _SIZE_OF_X = "hidden_size"
    _ROTATED = "intermediate_size"

    @classmethod
    def from_weights(
        cls: type[_Layer],
        gate_up: QuantizedWeight,
        down: QuantizedWeight,
        *,
        gate_up_bias: Any = None,
        down_bias: Any = None,
        activation: Activation = PLAIN_SWIGLU,
        first_expert: int = 0,
        device: Any = None,
    ) -> _Layer:
        """A layer around gate_up (E, H, 2I) and down (E, I, H), whose memory it shares."""
        others = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        arguments = {"activation": activation, "first_expert": first_expert}
        return cls._from_experts(gate_up, down, others, arguments, device)

    @classmethod
    def from_checkpoint(
        cls: type[_Layer],
        folder: Checkpoint | StrPath,
        prefix: str,
        *,
        tp: int = 1,
        ep: int = 1,
        rank: int = 0,
        input_format: str | None = None,
        round_small_groups: bool = False,
        device: Any = None,
    ) -> _Layer:
        """A rank's share of a published layer's experts.

        It takes the whole model's expert ids, and the ranks' results add up to the layer's. The
        activations are the checkpoint's own, unless `input_format` names others.
        """
        cls._shared.checked.flag("round_small_groups", round_small_groups)
        share = {"tp": tp, "ep": ep, "rank": rank}
        return cls._reading(folder, prefix, share, input_format, round_small_groups, device)()

    @classmethod
    def _reading(
        cls: type[_Layer],
        folder: Checkpoint | StrPath,
        prefix: str,
        share: dict[str, Any],
        input_format: str | None,
        round_small_groups: bool,
        device: Any,
    ) -> Callable[[], _Layer]:
        """Does the host's part of `from_checkpoint`, and returns a function for the device's."""
        as_stored = cls._shared.storage.packs_codes_on(device)
        experts = read_share(folder, prefix, **share, as_stored=as_stored)
        input_format, kind = cls._input_format(input_format), cls._shared.weight_type
        weights, others = [], {"gate_up_input_columns": experts.gate_up.input_columns}
        for gemm, plain in ("gate_up", experts.gate_up), ("down", experts.down):
            with naming(f"{prefix}'s {gemm}"):
                if gemm == "gate_up" and plain.hadamard_block_size:
                    raise InputError("it has a Hadamard step, which experts take only for down")
                weight = packing(plain, input_format, round_small_groups, folder, kind, device)
            weights.append(weight)
            others |= {f"{gemm}_bias": plain.bias, f"{gemm}_pre_quant_scale": plain.pre_quant_scale}
        activation = _GEGLUS.get(experts.activation) or Swiglu(
            experts.swiglu_alpha, experts.swiglu_limit or math.inf, _UP_OFFSETS[experts.activation]
        )
        arguments = {
            "activation": activation,
            "first_expert": experts.first,
            "hadamard_block_size": experts.down.hadamard_block_size,
        }
        return lambda: cls._from_experts(weights[0](), weights[1](), others, arguments, None)

    @classmethod
    def _from_experts(
        cls: type[_Layer],
        gate_up: QuantizedWeight,
        down: QuantizedWeight,
        others: dict[str, Any],
        arguments: Settings,
        device: Any,
    ) -> _Layer:
        gate_up = cls._shared.weight_type.of(gate_up, device)
        down = cls._shared.weight_type.of(down, gate_up.device)
        is_gathered = others.get("gate_up_input_columns") is not None
        count, intermediate, hidden = (0, *down.shape)[-3:]
        k = gate_up.shape[-2] if is_gathered else hidden
        if gate_up.shape != (count, k, 2 * intermediate):
            raise ValueError(
                f"gate_up is {gate_up} and down {down}, but they must be (E, H, 2I) and (E, I, H)"
            )
        # Where only one GEMM has a bias or a smoothing scale, the other gets one of no effect.
        for name, neutral, sizes in (
            ("bias", 0, (2 * intermediate, hidden)),
            ("pre_quant_scale", 1, (hidden, intermediate)),
        ):
            keys = f"gate_up_{name}", f"down_{name}"
            arguments[name] = any(others.get(it) is not None for it in keys)
            for key, size in zip(keys, sizes, strict=True):
                if arguments[name] and others.get(key) is None:
                    others[key] = np.full((count, size), neutral, np.float32)
        arguments |= {name: getattr(gate_up.format, name) for name in FORMAT}
        arguments |= dict(zip(cls._SIZES, (count, hidden, intermediate), strict=True))
        arguments["gathered_k"] = k * is_gathered
        arguments["down_format"] = tuple(getattr(down.format, name) for name in FORMAT)
        return cls._from_weights({"gate_up_": gate_up, "down_": down}, others, arguments, None)

    @property
    def gate_up(self) -> QuantizedWeight:
        """The layer's own tensors, for the ops."""
        return self._weight("gate_up_")

    @property
    def down(self) -> QuantizedWeight:
        return self._weight("down_")

    @property
    def activation(self) -> Activation:
        values = self._settings["activation"]
        return Geglu(*values) if len(values) == 1 else Swiglu(*values)

    def forward(self, x: Any, topk_ids: Any, topk_weights: Any) -> Any:
        if self._missing:
            self._check_complete()
        settings, dtype = self._settings, self._shared.result_dtype(x)
        if settings["first_expert"] or self._has_steps:
            self._check_kinds(x, topk_ids, topk_weights)
        if settings["first_expert"]:
            topk_ids = topk_ids - settings["first_expert"]
        if self._has_steps:
            return self._cast(self._with_steps(x, topk_ids, topk_weights, dtype), dtype)
        return self._shared.mix(
            self._cast(x, "bfloat16") if dtype == "float32" else x,
            (topk_ids, topk_weights),
            self._operand("gate_up_"),
            self._operand("down_"),
            (self.gate_up_bias, self.down_bias),
            settings["activation"],
            dtype,
        )

    def _with_steps(self, x: Any, topk_ids: Any, topk_weights: Any, dtype: str) -> Any:
        """Routes with the framework's ops, which leave room to transform each GEMM's input."""
        library, shared, settings = self._library, self._shared, self._settings
        count, hidden = self.num_experts, self.hidden_size
        top_k = self._top_k(x, topk_ids, topk_weights)
        ids = self._cast(topk_ids, "int64").flatten()
        is_ours = (ids >= 0) & (ids < count)
        ids = library.where(is_ours, ids, library.full_like(ids, count))
        order = library.argsort(ids, stable=True)
        owners = shared.gather_rows(ids, order)
        ends = library.searchsorted(owners, self.expert_ids, right=True)
        owners = owners.clip(max=count - 1)

        rows = self._cast(shared.gather_rows(x.reshape([-1, hidden]), order // top_k), "float32")
        if settings["pre_quant_scale"]:
            rows = rows * shared.gather_rows(self.gate_up_pre_quant_scale, owners)
        if settings["gathered_k"]:
            rows = self._take(rows, shared.gather_rows(self.gate_up_input_columns, owners))

        routing = ("offsets", ends, 0), owners
        if settings["pre_quant_scale"] or settings["hadamard_block_size"]:
            both, half = self._product("gate_up_", rows, routing, dtype), self.intermediate_size
            rows = activated(both[:, :half], both[:, half:], settings["activation"])
            if settings["pre_quant_scale"]:
                rows = rows * shared.gather_rows(self.down_pre_quant_scale, owners)
            if settings["hadamard_block_size"]:
                rows = self._rotated(rows)
            rows = self._product("down_", rows, routing, dtype)
        else:
            narrow = "float16" if dtype == "float16" else "bfloat16"
            rows = shared.feed_forward(
                rows if self.input_format == "fp8" else self._cast(rows, narrow),
                self._operand("gate_up_"),
                self._operand("down_"),
                (self.gate_up_bias, self.down_bias),
                None,
                routing[0],
                settings["activation"],
                ("float32", "float32"),
            )
        weights = self._cast(topk_weights, "float32").flatten()
        terms = shared.gather_rows(rows, library.argsort(order)) * weights.unsqueeze(-1)
        terms = library.where(is_ours.unsqueeze(-1), terms, library.zeros_like(terms))
        out = terms.reshape([-1, top_k, hidden]).sum(1)
        return out if len(x.shape) == 2 else self._shaped_like(out, x)

    def _product(self, prefix: str, rows: Any, routing: tuple[Rows, Any], dtype: str) -> Any:
        """One GEMM, from float32 to float32. `routing` also has each row's expert."""
        shared, w, bias = self._shared, self._operand(prefix), getattr(self, prefix + "bias")
        down = self._settings["down_format"] if prefix == "down_" else None
        if (down[1] if down else self.input_format) == "fp8":  # The GEMM quantises the rows.
            out_dtype = "float32" if prefix == "down_" else "bfloat16"
            return self._cast(
                shared.multiply(rows, w, bias, None, routing[0], out_dtype), "float32"
            )
        if dtype != "float16":
            return shared.multiply(
                self._cast(rows, "bfloat16"), w, bias, None, routing[0], "float32"
            )
        has_bias = self._settings["bias"]
        # As in `ops.moe`, a scale keeps each row and its sums within float16's range.
        scale = rows.abs().amax(-1, keepdim=True).clip(min=1e-30) / 4
        out = shared.multiply(self._cast(rows / scale, dtype), w, None, None, routing[0], "float32")
        return out * scale + shared.gather_rows(bias, routing[1]) if has_bias else out * scale

    def _check_kinds(self, x: Any, topk_ids: Any, topk_weights: Any) -> None:
        """The framework's arithmetic would take more kinds than `ops.moe` does."""
        self._check_floating("x", x)
        self._check_floating("topk_weights", topk_weights)
        dtype = self._shared.checked.tensor("topk_ids", topk_ids).dtype
        if dtype not in (self._library.int32, self._library.int64):
            raise TypeError(f"topk_ids must be int32 or int64, not {dtype}")

    def _top_k(self, x: Any, topk_ids: Any, topk_weights: Any) -> Any:
        """Refuses the shapes that `ops.moe` would."""
        hidden = self.hidden_size
        if len(x.shape) == 0 or x.shape[-1] != hidden:
            raise ValueError(f"x has shape {list(x.shape)}, but must be [..., H] with H={hidden}")
        for name, it in ("topk_ids", topk_ids), ("topk_weights", topk_weights):
            if len(it.shape) != len(x.shape) or _differ(
                it.shape, [*x.shape[:-1], topk_ids.shape[-1]]
            ):
                raise ValueError(f"{name} has shape {list(it.shape)}, but must be [..., top_k]")
        if not 1 <= (top_k := topk_ids.shape[-1]) <= _MOST_CHOICES:
            raise ValueError(f"top_k is {top_k}, but must be from 1 to {_MOST_CHOICES}")
        return top_k

    def _add_constants(self, device: Any) -> None:
        super()._add_constants(device)
        steps = "pre_quant_scale", "hadamard_block_size", "gathered_k"
        self._has_steps = any(self._settings[name] for name in steps)
        if self._has_steps:
            ids = np.arange(self._settings["num_experts"], dtype=np.int64)
            self._register("expert_ids", self._shared.storage.tensor(ids, device), stored=False)

    @classmethod
    def _check_own(cls, settings: Settings) -> None:
        gate, *numbers = attributes_of(settings["activation"])
        named = zip(Swiglu._fields, numbers, strict=True)
        alpha, limit, up_offset = (cls._shared.checked.host_float(*it) for it in named)
        if not (math.isfinite(alpha) and limit > 0 and math.isfinite(up_offset)):
            raise ValueError(
                f"activation is {Swiglu(alpha, limit, up_offset)}, but alpha and up_offset must "
                "be finite, and limit above 0, or infinite for none"
            )
        settings["activation"] = tuple(_GEGLUS.get(gate) or (alpha, limit, up_offset))
        if settings["down_format"] is not None:
            down = Format.of(*settings["down_format"])
            values = tuple(getattr(down, name) for name in FORMAT)
            is_same = values == tuple(settings[name] for name in FORMAT)
            settings["down_format"] = None if is_same else values

    @staticmethod
    def _gemms(settings: Settings) -> dict[str, tuple[Format, tuple[int, ...]]]:
        count, hidden, intermediate = (settings[name] for name in MoeLayer._SIZES)
        format = Format.of(*(settings[name] for name in FORMAT))
        down = Format.of(*settings["down_format"]) if settings["down_format"] else format
        return {
            "gate_up_": (format, (count, settings["gathered_k"] or hidden, 2 * intermediate)),
            "down_": (down, (count, intermediate, hidden)),
        }

    @staticmethod
    def _other_slots(settings: Settings) -> dict[str, Part | None]:
        slots = {
            "gate_up_pre_quant_scale": ("pre_quant_scale", "hidden_size", "float32"),
            "down_pre_quant_scale": ("pre_quant_scale", "intermediate_size", "float32"),
            "gate_up_input_columns": ("gathered_k", "gathered_k", "int32"),
        }
        return {
            name: Part((settings["num_experts"], settings[size]), dtype)
            if settings[needs]
            else None
            for name, (needs, size, dtype) in slots.items()
        }


def _differ(shape: Any, wanted: Any) -> bool:
    """A traced size may be unknown, and is then -1 or no plain integer."""
    for at in range(len(shape)):
        one, other = shape[at], wanted[at]
        if (
            isinstance(one, int)
            and isinstance(other, int)
            and one != other
            and -1 not in (one, other)
        ):
            return True
    return False
