"""The routed experts of a mixture-of-experts layer."""

import math
from typing import Any, ClassVar, TypeVar

import numpy as np

from paddle_tune import _core
from paddle_tune.checkpoint import Checkpoint, read_experts
from paddle_tune.checkpoint.folder import naming
from paddle_tune.errors import InputError, excerpt
from paddle_tune.frontend.layers import state
from paddle_tune.frontend.layers.packed import PackedLayer, check_rotation
from paddle_tune.frontend.layers.state import Settings, Slot
from paddle_tune.frontend.moe import PLAIN_SWIGLU, Swiglu, checked_activation
from paddle_tune.store.files import StrPath

_Layer = TypeVar("_Layer", bound="MoeLayer")
_SIZES = ("num_experts", "hidden_size", "intermediate_size")
_UP_OFFSETS = {"swiglu": 0.0, "swigluoai": 1.0}
_MOST_CHOICES = 64  # Of a token, as in `ops.moe`.
_DEFAULTS: Settings = {
    "weight_format": "int4",
    "groupsize": -1,
    "zero_points": False,
    "scale_dtype": "float16",
    "bias": False,
    "activation": PLAIN_SWIGLU,
    "first_expert": 0,
    "pre_quant_scale": False,
    "hadamard_block_size": 0,
}


class MoeLayer(PackedLayer):
    _ARGUMENTS: ClassVar = {*_SIZES, *_DEFAULTS}

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        weight_format: str = "int4",
        groupsize: int = -1,
        zero_points: bool = False,
        scale_dtype: Any = "float16",
        bias: bool = False,
        activation: Swiglu = PLAIN_SWIGLU,
        first_expert: int = 0,
        pre_quant_scale: bool = False,
        hadamard_block_size: int = 0,
    ) -> None:
        super().__init__(locals())

    @classmethod
    def from_checkpoint(
        cls: type[_Layer],
        folder: Checkpoint | StrPath,
        prefix: str,
        *,
        tp: int = 1,
        ep: int = 1,
        rank: int = 0,
        round_small_groups: bool = False,
    ) -> _Layer:
        """A rank's share of a published layer's experts, as `read_experts` cuts them.

        It takes the whole model's expert ids, and the ranks' results add up to the layer's.
        """
        cls._shared.checked.flag("round_small_groups", round_small_groups)
        experts = read_experts(folder, prefix, tp=tp, ep=ep, rank=rank)
        if experts.activation not in _UP_OFFSETS:
            raise InputError(
                f"layer {prefix}: its activation is {excerpt(experts.activation)}, and W4A8MoE "
                "computes only SwiGLU; give what read_experts reads to the grouped GEMMs"
            )
        gemms = {"gate_up": experts.gate_up, "down": experts.down}
        has_bias = any(it.bias is not None for it in gemms.values())
        has_smoothing = any(it.pre_quant_scale is not None for it in gemms.values())
        form = state.format_of(experts.down)
        if state.format_of(experts.gate_up) != form:
            form["scale_dtype"] = "float32"
        arrays: dict[str, Any] = {}
        for gemm, weights in gemms.items():
            with naming(f"{prefix}'s {gemm}"):
                if gemm == "gate_up" and weights.hadamard_block_size:
                    raise InputError("it has a Hadamard step, which W4A8MoE takes only for down")
                own = state.packed_arrays(weights, round_small_groups)
            if form.get("scale_dtype") == "float32":
                own["scale"] = weights.scale.astype(np.float32, copy=False)
            if has_bias and weights.bias is None:
                own["bias"] = np.zeros((experts.count, weights.n), np.float32)
            if has_smoothing:
                factor = 1 if weights.pre_quant_scale is None else weights.pre_quant_scale
                own["pre_quant_scale"] = np.full((experts.count, weights.k), factor, np.float32)
            arrays |= {f"{gemm}_{name}": array for name, array in own.items()}
        limit, up_offset = experts.swiglu_limit or math.inf, _UP_OFFSETS[experts.activation]
        arguments = {
            "num_experts": experts.count,
            "hidden_size": experts.down.n,
            "intermediate_size": experts.down.k,
            "bias": has_bias,
            "activation": Swiglu(experts.swiglu_alpha, limit, up_offset),
            "first_expert": experts.first,
            "pre_quant_scale": has_smoothing,
            "hadamard_block_size": experts.down.hadamard_block_size,
        }
        return cls._of(arguments | form, arrays)

    def forward(self, x: Any, topk_ids: Any, topk_weights: Any) -> Any:
        self._check_loaded()
        self._check_kinds(x, topk_ids, topk_weights)
        settings, is_wide = self._settings, x.dtype == self._library.float32
        if settings["first_expert"]:
            topk_ids = topk_ids - settings["first_expert"]
        if settings["pre_quant_scale"] or settings["hadamard_block_size"]:
            return self._step_by_step(x, topk_ids, topk_weights)
        out = self._ops.moe(
            self._cast(x, "bfloat16") if is_wide else x,
            topk_ids,
            topk_weights,
            self._operands("gate_up"),
            self._operands("down"),
            groupsize=settings["groupsize"],
            gate_up_bias=self._part("gate_up", "bias"),
            down_bias=self._part("down", "bias"),
            activation=settings["activation"],
        )
        return self._cast(out, "float32") if is_wide else out

    def _part(self, gemm: str, name: str) -> Any:
        return getattr(self, gemm + "_" + name)

    def _operands(self, gemm: str) -> tuple[Any, ...]:
        weight, scale = self._part(gemm, "weight"), self._part(gemm, "scale")
        if self._settings["weight_format"] == "mxfp4":
            return weight, self._part(gemm, "table_offsets"), scale
        return weight, scale, self._part(gemm, "zero_points")

    def _step_by_step(self, x: Any, topk_ids: Any, topk_weights: Any) -> Any:
        """`ops.moe` in the framework's ops, which leave room to transform each GEMM's input."""
        library, ops, count = self._library, self._ops, self._settings["num_experts"]
        dtype = self._checked_tokens(x, topk_ids, topk_weights)
        top_k = topk_ids.shape[1]
        ids = self._cast(topk_ids, "int64").flatten()
        is_ours = (ids >= 0) & (ids < count)
        ids = library.where(is_ours, ids, library.full_like(ids, count))
        order = library.argsort(ids, stable=True)
        owners = ops.gather_rows(ids, order)
        ends = library.searchsorted(owners, self._part("expert", "ids"), right=True)

        rows = self._cast(ops.gather_rows(x, order // top_k), "float32")
        rows = self._multiply("gate_up", self._smoothed("gate_up", rows, owners), ends)
        alpha, limit, up_offset = self._settings["activation"]
        half = self._settings["intermediate_size"]
        gate, up = rows[:, :half], rows[:, half:]
        if limit != math.inf:
            gate, up = gate.clip(max=limit), up.clip(-limit, limit)
        rows = self._smoothed("down", gate * (alpha * gate).sigmoid() * (up + up_offset), owners)
        if self._settings["hadamard_block_size"]:
            rows = self._rotated(rows)
        rows = self._multiply("down", rows, ends)

        # Other ranks' rows hold anything, and an index past the end gathers zeros instead.
        places = library.where(is_ours, library.argsort(order), library.full_like(ids, 2**62))
        weights = self._cast(topk_weights, "float32").flatten()
        weights = library.where(is_ours, weights, library.zeros_like(weights))
        terms = ops.gather_rows(rows, places) * weights.unsqueeze(-1)
        return self._cast(terms.reshape([-1, top_k, x.shape[1]]).sum(1), dtype)

    def _check_kinds(self, x: Any, topk_ids: Any, topk_weights: Any) -> None:
        """The framework's arithmetic would take more kinds than `ops.moe` does."""
        self._check_floating("x", x)
        self._check_floating("topk_weights", topk_weights)
        dtype = self._shared.checked.tensor("topk_ids", topk_ids).dtype
        if dtype not in (self._library.int32, self._library.int64):
            raise TypeError(f"topk_ids must be int32 or int64, not {dtype}")

    def _checked_tokens(self, x: Any, topk_ids: Any, topk_weights: Any) -> str:
        """Refuses the shapes that `ops.moe` would. Gives the dtype of x."""
        library, hidden = self._library, self._settings["hidden_size"]
        if len(x.shape) != 2 or x.shape[1] != hidden:
            raise ValueError(f"x has shape {list(x.shape)}, but must be [T, H] with H={hidden}")
        for name, it in ("topk_ids", topk_ids), ("topk_weights", topk_weights):
            if len(it.shape) != 2 or _differ(it.shape, [x.shape[0], topk_ids.shape[1]]):
                raise ValueError(f"{name} has shape {list(it.shape)}, but must be [T, top_k]")
        if not 1 <= (top_k := topk_ids.shape[1]) <= _MOST_CHOICES:
            raise ValueError(f"top_k is {top_k}, but must be from 1 to {_MOST_CHOICES}")
        if x.dtype == library.float32:
            return "float32"
        return "float16" if x.dtype == library.float16 else "bfloat16"

    def _smoothed(self, gemm: str, rows: Any, owners: Any) -> Any:
        if not self._settings["pre_quant_scale"]:
            return rows
        return rows * self._ops.gather_rows(self._part(gemm, "pre_quant_scale"), owners)

    def _multiply(self, gemm: str, rows: Any, ends: Any) -> Any:
        x_fp8, x_scale = self._ops.quantize_fp8(rows)
        out = self._ops.fp8int4_grouped_gemm(
            x_fp8,
            self._part(gemm, "weight"),
            self._part(gemm, "scale"),
            ends,
            zero_points=self._part(gemm, "zero_points"),
            bias=self._part(gemm, "bias"),
            x_scale=x_scale,
            groupsize=self._settings["groupsize"],
        )
        return self._cast(out, "float32")

    def _add_constants(self) -> None:
        super()._add_constants()
        if self._settings["pre_quant_scale"] or self._settings["hadamard_block_size"]:
            ids = np.arange(self._settings["num_experts"], dtype=np.int64)
            self._register("expert_ids", ids, stored=False)

    @classmethod
    def _checked(cls, **arguments: Any) -> Settings:
        given, checked = _DEFAULTS | arguments, cls._shared.checked
        settings: Settings = {}
        for name in *_SIZES, "first_expert":
            settings[name] = checked.integer(name, given.pop(name))
            if settings[name] < (least := int(name in _SIZES)):
                raise ValueError(f"{name} is {settings[name]}, but must be at least {least}")
        for name in "bias", "pre_quant_scale":
            settings[name] = checked.flag(name, given.pop(name))
        activation = zip(Swiglu._fields, checked_activation(given.pop("activation")), strict=True)
        settings["activation"] = tuple(checked.host_float(*it) for it in activation)
        alpha, limit, up_offset = settings["activation"]
        if not (math.isfinite(alpha) and limit > 0 and math.isfinite(up_offset)):
            raise ValueError(
                f"activation is {Swiglu(alpha, limit, up_offset)}, but alpha and up_offset must "
                "be finite, and limit above 0, or infinite for none"
            )
        settings |= cls._checked_format(("int4", "mxfp4", "fp8_block"), **given)

        count, hidden, intermediate = (settings[name] for name in _SIZES)
        form = settings["weight_format"]
        if form == "int4":
            op = _core.fp8int4_grouped_op(
                "offsets", settings["groupsize"], settings["zero_points"], count
            )
        else:
            op = (_core.fp8fp4_op if form == "mxfp4" else _core.fp8_block_op)("offsets", count)
            for name in "pre_quant_scale", "hadamard_block_size", "bias":
                if settings[name] and (name, form) != ("bias", "mxfp4"):
                    raise ValueError(f"{form} experts take no {name}")
        for n, k in (2 * intermediate, hidden), (hidden, intermediate):
            if reason := _core.why_unsupported(op, n, k):
                raise ValueError(f"no W4A8MoE has H={hidden} and I={intermediate}: {reason}")
        check_rotation(settings, "intermediate_size")
        return settings

    def _slots(self) -> dict[str, Slot | None]:
        count, hidden, intermediate = (self._settings[name] for name in _SIZES)
        slots: dict[str, Slot | None] = {}
        for gemm, n, k in ("gate_up", 2 * intermediate, hidden), ("down", hidden, intermediate):
            own = state.weight_slots(self._settings, n, k, count)
            smoothing = Slot([count, k], "float32")
            own["pre_quant_scale"] = smoothing if self._settings["pre_quant_scale"] else None
            slots |= {f"{gemm}_{name}": slot for name, slot in own.items()}
        return slots


def _differ(shape: list[Any], wanted: list[Any]) -> bool:
    """A traced size may be unknown, and is then no plain integer."""
    is_known = isinstance(shape[0], int) and isinstance(wanted[0], int)
    differ: bool = shape[1] != wanted[1] or (is_known and shape[0] != wanted[0])
    return differ
