"""A linear layer with 4-bit weights."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from paddle_tune import _core
from paddle_tune.checkpoint import Checkpoint, read_linear
from paddle_tune.checkpoint.folder import naming
from paddle_tune.checkpoint.packing import Axis
from paddle_tune.checkpoint.scheme import INT4_GROUPSIZES
from paddle_tune.checkpoint.tensors import Array
from paddle_tune.errors import InputError
from paddle_tune.frontend.layers import state
from paddle_tune.frontend.layers.packed import PackedLayer, check_rotation
from paddle_tune.frontend.layers.state import Settings, Slot
from paddle_tune.store.files import StrPath

_Layer = TypeVar("_Layer", bound="LinearLayer")
_LARGEST_E4M3 = 448.0
_PLAIN = {
    "weight_format": "int4",
    "zero_points": False,
    "scale_dtype": "float16",
    "hadamard_block_size": 0,
    "static_x_scale": False,
    "pre_quant_scale": False,
}


class LinearLayer(PackedLayer):
    _ARGUMENTS: ClassVar = {"in_features", "out_features", "groupsize", "bias", *_PLAIN}

    weight: Any
    scale: Any
    table_offsets: Any
    zero_points: Any
    bias: Any
    x_scale: Any
    pre_quant_scale: Any

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        groupsize: int = -1,
        bias: bool = True,
        weight_format: str = "int4",
        zero_points: bool = False,
        scale_dtype: Any = "float16",
        static_x_scale: bool = False,
        pre_quant_scale: bool = False,
        hadamard_block_size: int = 0,
    ) -> None:
        super().__init__(locals())

    @classmethod
    def from_checkpoint(
        cls: type[_Layer],
        folder: Checkpoint | StrPath,
        name: str | Sequence[str],
        *,
        tp: int = 1,
        rank: int = 0,
        split: Axis = "n",
        replicas: Sequence[int] | None = None,
        static_x_scale: bool = False,
        round_small_groups: bool = False,
    ) -> _Layer:
        """A rank's share of a published layer, or of several fused along N, as `read_linear` cuts.

        x gets a scale for each token, unless `static_x_scale` asks for the checkpoint's one.
        """
        cls._shared.checked.flag("static_x_scale", static_x_scale)
        cls._shared.checked.flag("round_small_groups", round_small_groups)
        weights = read_linear(folder, name, tp=tp, rank=rank, split=split, replicas=replicas)
        with naming(*[name] if isinstance(name, str) else name):
            if weights.variant.format == "fp8_block":
                raise InputError("it is block-scaled fp8; give what read_linear reads to fp8_gemm")
            if static_x_scale and weights.x_scale is None:
                raise InputError("it stores no activation scale; leave out static_x_scale")
            arrays = state.packed_arrays(weights, round_small_groups)
        if static_x_scale and weights.x_scale is not None:
            arrays["x_scale"] = weights.x_scale.reshape(1)
        if weights.pre_quant_scale is not None:
            arrays["pre_quant_scale"] = weights.pre_quant_scale.astype("float32")
        arguments = {
            "in_features": weights.k,
            "out_features": weights.n,
            "bias": weights.bias is not None,
            "static_x_scale": static_x_scale,
            "pre_quant_scale": weights.pre_quant_scale is not None,
            "hadamard_block_size": weights.hadamard_block_size,
        }
        return cls._of(arguments | state.format_of(weights), arrays)

    def _add_constants(self) -> None:
        super()._add_constants()
        self.in_features: int = self._settings["in_features"]
        self.out_features: int = self._settings["out_features"]
        self.groupsize: int = self._settings["groupsize"]

    def forward(self, x: Any) -> Any:
        self._check_loaded()
        library, ops = self._library, self._ops
        x_fp8, x_scale = self._quantized(x)
        out_dtype = "float16" if x.dtype == library.float16 else "bfloat16"
        if self.table_offsets is not None:
            w = self.weight, self.table_offsets, self.scale
            out = ops.fp8fp4_gemm(x_fp8, w, bias=self.bias, x_scale=x_scale, out_dtype=out_dtype)
        else:
            out = ops.fp8int4_gemm(
                x_fp8,
                self.weight,
                self.scale,
                zero_points=self.zero_points,
                bias=self.bias,
                x_scale=x_scale,
                groupsize=self.groupsize,
                out_dtype=out_dtype,
            )
        return self._cast(out, "float32") if x.dtype == library.float32 else out

    def _quantized(self, x: Any) -> Any:
        if self.pre_quant_scale is not None:
            x = self._widened(x) * self.pre_quant_scale
        if self._settings["hadamard_block_size"]:
            x = self._rotated(self._widened(x))
        if self.x_scale is None:
            return self._ops.quantize_fp8(x)
        scaled = (self._widened(x) / self.x_scale).clip(-_LARGEST_E4M3, _LARGEST_E4M3)
        x_scale = self._library.ones_like(scaled[..., :1]) * self.x_scale
        return self._cast(scaled, "float8_e4m3fn"), x_scale

    def _widened(self, x: Any) -> Any:
        """The framework's arithmetic would broadcast a wrong x, where our ops refuse it."""
        self._check_floating("x", x)
        k = self.in_features
        if len(x.shape) == 0 or x.shape[-1] not in (k, -1):
            raise ValueError(f"x has shape {list(x.shape)}, but must be [..., K] with K={k}")
        return self._cast(x, "float32")

    @classmethod
    def _checked(cls, **arguments: Any) -> Settings:
        given, checked = {"groupsize": -1, **_PLAIN, **arguments}, cls._shared.checked
        k = checked.integer("in_features", given.pop("in_features"))
        n = checked.integer("out_features", given.pop("out_features"))
        settings: Settings = {"in_features": k, "out_features": n, "bias": bool(given.pop("bias"))}
        for name in "static_x_scale", "pre_quant_scale":
            settings[name] = checked.flag(name, given.pop(name))
        settings |= cls._checked_format(("int4", "mxfp4"), **given)
        if settings["weight_format"] == "mxfp4":
            op = _core.fp8fp4_op()
        else:
            op = _core.fp8int4_op(settings["groupsize"], settings["zero_points"])
        if reason := _core.why_unsupported(op, n, k):
            raise ValueError(f"no W4A8Linear goes from {k} to {n} features: {reason}")
        check_rotation(settings, "in_features")
        return settings

    def _slots(self) -> dict[str, Slot | None]:
        settings, k = self._settings, self._settings["in_features"]
        return state.weight_slots(settings, settings["out_features"], k) | {
            "x_scale": Slot([1], "float32") if settings["static_x_scale"] else None,
            "pre_quant_scale": Slot([k], "float32") if settings["pre_quant_scale"] else None,
        }

    def _state_version(self) -> int:
        return state.PLAIN_VERSION if _PLAIN.items() <= self._settings.items() else state.VERSION

    @classmethod
    def _settings_in(cls, stored: Mapping[str, Array]) -> Settings:
        version = state.entry(stored, "layout_version")
        if state.check_version(version, state.PLAIN_VERSION, state.VERSION) == state.VERSION:
            return super()._settings_in(stored)
        weight, scale = state.entry(stored, "weight"), state.entry(stored, "scale")
        if weight.ndim != 2 or scale.ndim not in (1, 2):
            raise ValueError(
                f"weight is {list(weight.shape)} and scale {list(scale.shape)}, "
                "but they must be [N/2,K], and [N] or [groups,N]"
            )
        k, (*groups, n) = weight.shape[1], scale.shape
        # Groupsizes that give one count of groups give one result, as each covers all of K.
        groupsize = next((it for it in INT4_GROUPSIZES if [-(-k // it)] == groups), -1)
        return {
            "in_features": k,
            "out_features": n,
            "groupsize": groupsize,
            "bias": "bias" in stored,
        }
