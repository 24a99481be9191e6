"""A linear layer with quantised weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from paddle_tune.checkpoint import Checkpoint
from paddle_tune.checkpoint.folder import naming
from paddle_tune.checkpoint.linear import read_linear_share
from paddle_tune.errors import InputError
from paddle_tune.frontend.gemm import DENSE
from paddle_tune.frontend.layers import state
from paddle_tune.frontend.layers.checkpoints import packing
from paddle_tune.frontend.layers.loading import LoadingLayer
from paddle_tune.frontend.layers.packed import FORMAT
from paddle_tune.frontend.layers.state import Settings
from paddle_tune.store.files import StrPath
from paddle_tune.weights import Format, QuantizedWeight
from paddle_tune.weights.format import Part

_Layer = TypeVar("_Layer", bound="LinearLayer")
_LARGEST_E4M3 = 448.0
# A row whose largest value is in this range becomes float16 without overflow or loss to subnormals.
_FLOAT16_ABSMAX = 2.0**-4, 2.0**15


def has_patched_forward(module: Any) -> bool:
    """Whether `forward` was set on this instance. accelerate's wrapper only moves tensors."""
    own = vars(module)
    forward = own.get("_old_forward", own.get("forward"))
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


class LinearLayer(LoadingLayer):
    in_features: int
    out_features: int
    weight_format: str
    input_format: str
    groupsize: int
    bias: Any
    x_scale: Any
    pre_quant_scale: Any
    input_columns: Any
    output_columns: Any

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        weight_format: str = "int4",
        input_format: str | None = None,
        groupsize: int | None = None,
        zero_points: bool = False,
        scale_dtype: Any = "float16",
        bias: bool = True,
        static_x_scale: bool = False,
        pre_quant_scale: bool = False,
        hadamard_block_size: int = 0,
        gathered_k: int = 0,
        padded_n: int = 0,
    ) -> None:
        super().__init__(locals())

    _SIZES = ("in_features", "out_features")
    _DEFAULTS: ClassVar[Any] = __init__.__kwdefaults__
    _SIZE_OF_X = _ROTATED = "in_features"

    @staticmethod
    def _matrix_of(linear: Any) -> Any:
        """The weight [K,N] of the framework's own linear layer."""
        raise NotImplementedError

    @staticmethod
    def _has_forward_hooks(linear: Any) -> bool:
        raise NotImplementedError

    @classmethod
    def _has_own_forward(cls, linear: Any) -> bool:
        is_overridden = type(linear).forward is not cls._library.nn.Linear.forward
        return is_overridden or has_patched_forward(linear)

    @classmethod
    def from_weight(
        cls: type[_Layer],
        w: QuantizedWeight,
        bias: Any = None,
        *,
        pre_quant_scale: Any = None,
        hadamard_block_size: int = 0,
        input_columns: Any = None,
        x_scale: Any = None,
        output_columns: Any = None,
        in_features: int | None = None,
        device: Any = None,
    ) -> _Layer:
        """A layer around w (K, N), whose memory it shares. The keywords are steps, in order.

        `input_columns` and `output_columns` pick the columns of x and of the result. Give
        `in_features` where the first makes it differ from K.
        """
        w = cls._shared.weight_type.of(w, device)
        if len(w.shape) != 2:
            raise ValueError(f"w is {w}, but a linear layer needs one matrix")
        k, n = w.shape
        arguments = {name: getattr(w.format, name) for name in FORMAT} | {
            "in_features": k if in_features is None else in_features,
            "out_features": n if output_columns is None else len(output_columns),
            "bias": bias is not None,
            "static_x_scale": x_scale is not None,
            "pre_quant_scale": pre_quant_scale is not None,
            "hadamard_block_size": hadamard_block_size,
            "gathered_k": 0 if input_columns is None else k,
            "padded_n": 0 if output_columns is None else n,
        }
        cls._check_columns("input_columns", input_columns, arguments["in_features"])
        cls._check_columns("output_columns", output_columns, n)
        if x_scale is not None:
            x_scale = cls._shared.checked.host_float("x_scale", x_scale)
            if not 0 < x_scale < np.inf:
                raise ValueError(f"x_scale is {x_scale}, but must be above 0 and finite")
        others = {
            "bias": bias,
            "x_scale": None if x_scale is None else np.array([x_scale]),
            "pre_quant_scale": pre_quant_scale,
            "input_columns": input_columns,
            "output_columns": output_columns,
        }
        return cls._from_weights({"": w}, others, arguments, None)

    @classmethod
    def _check_columns(cls, name: str, given: Any, size: int) -> None:
        if given is not None:
            columns = cls._array(name, given)
            if (outside := columns[(columns < 0) | (columns >= size)]).size:
                raise ValueError(f"{name} holds {outside[0]}, but must be from 0 to {size - 1}")

    @classmethod
    def from_linear(
        cls: type[_Layer],
        linear: Any,
        weight_format: str = "int4",
        *,
        groupsize: int | None = None,
        input_format: str | None = None,
        method: str = "mse",
    ) -> _Layer:
        """A copy of the framework's own linear layer, on its device, as `ops.quantize` makes it."""
        options: Any = {"groupsize": groupsize, "input_format": input_format, "method": method}
        matrix = cls._matrix_of(linear)
        if cls._has_own_forward(linear):
            raise TypeError(
                f"{type(linear).__name__} has its own forward, which a copy would lose; if it "
                "only multiplies and adds its bias, use from_weight with ops.quantize"
            )
        if cls._has_forward_hooks(linear):
            raise ValueError(
                "linear has forward hooks, which a copy would lose; remove them first, and "
                "register on the copy those that still apply"
            )
        w = cls._shared.weight_type.quantize(matrix, weight_format, **options)
        layer = cls.from_weight(w, linear.bias)
        layer._open += ("groupsize",) * (groupsize is None)
        return layer

    @classmethod
    def from_checkpoint(
        cls: type[_Layer],
        folder: Checkpoint | StrPath,
        name: str | Sequence[str],
        *,
        tp: int = 1,
        rank: int = 0,
        split: Any = "n",
        replicas: Sequence[int] | None = None,
        input_format: str | None = None,
        static_x_scale: bool = False,
        round_small_groups: bool = False,
        device: Any = None,
    ) -> _Layer:
        """A rank's share of a published layer, or of several fused along N.

        The activations are the checkpoint's own, unless `input_format` names others. fp8 ones get
        a scale for each token, unless `static_x_scale` asks for the checkpoint's one.
        """
        cls._shared.checked.flag("static_x_scale", static_x_scale)
        cls._shared.checked.flag("round_small_groups", round_small_groups)
        share = {"tp": tp, "rank": rank, "split": split, "replicas": replicas}
        options = input_format, round_small_groups, device, static_x_scale
        return cls._reading(folder, name, share, *options)()

    @classmethod
    def _reading(
        cls: type[_Layer],
        folder: Checkpoint | StrPath,
        name: str | Sequence[str],
        share: dict[str, Any],
        input_format: str | None,
        round_small_groups: bool,
        device: Any,
        static_x_scale: bool = False,
    ) -> Callable[[], _Layer]:
        """Does the host's part of `from_checkpoint`, and returns a function for the device's."""
        as_stored = cls._shared.storage.packs_codes_on(device)
        plain = read_linear_share(folder, name, **share, as_stored=as_stored)
        with naming(*[name] if isinstance(name, str) else name):
            if static_x_scale and plain.x_scale is None:
                raise InputError("it stores no activation scale; leave out static_x_scale")
            input_format, kind = cls._input_format(input_format), cls._shared.weight_type
            weight = packing(plain, input_format, round_small_groups, folder, kind, device)
        return lambda: cls.from_weight(
            weight(),
            plain.bias,
            pre_quant_scale=plain.pre_quant_scale,
            hadamard_block_size=plain.hadamard_block_size,
            input_columns=plain.input_columns,
            x_scale=plain.x_scale if static_x_scale else None,
            output_columns=plain.output_columns,
            in_features=plain.in_features,
        )

    @property
    def quantized_weight(self) -> QuantizedWeight:
        """The layer's own tensors, for the ops."""
        return self._weight("")

    def forward(self, x: Any) -> Any:
        if self._missing:
            self._check_complete()
        shared, x_scale = self._shared, None
        dtype = shared.result_dtype(x, "")
        if self._has_steps or not dtype:  # Even e4m3 is refused, since it has lost its scale.
            x, x_scale = self._prepared(x, dtype)
        elif dtype == "float32" and self.input_format != "fp8":
            x = self._cast(x, "bfloat16")
        if self._has_steps and dtype == "float16" and self._steps_change_range():
            out = self._float16_product(x)
        else:
            out = shared.multiply(x, self._operand(""), self.bias, x_scale, DENSE, dtype)
        return self._take(out, self.output_columns) if self._settings["padded_n"] else out

    def _steps_change_range(self) -> bool:
        """Whether a 16-bit x can grow or shrink before its GEMM. fp8 has a scale of its own."""
        changes = self._settings["pre_quant_scale"] or self._settings["hadamard_block_size"]
        return self.input_format != "fp8" and bool(changes)

    def _float16_product(self, x: Any) -> Any:
        """Of a float32 x. A row that float16 cannot hold is scaled into its range, and back."""
        absmax = x.abs().amax(-1, keepdim=True).clip(min=1e-30)
        scale = absmax / absmax.clip(*_FLOAT16_ABSMAX)
        x = self._cast(x / scale, "float16")
        out = self._shared.multiply(x, self._operand(""), None, None, DENSE, "float32") * scale
        if self._settings["bias"]:
            out = out + self._cast(self.bias, "float32")
        return self._cast(out, "float16")

    def _prepared(self, x: Any, dtype: str) -> Any:
        """x after the steps that come before the GEMM, and its scale if it is e4m3 by then."""
        settings, k = self._settings, self.in_features
        self._check_floating("x", x)  # The framework would broadcast a wrong x.
        if len(x.shape) == 0 or x.shape[-1] not in (k, -1):
            raise ValueError(f"x has shape {list(x.shape)}, but must be [..., K] with K={k}")
        if settings["pre_quant_scale"]:
            x = self._cast(x, "float32") * self.pre_quant_scale
        if settings["hadamard_block_size"]:
            x = self._rotated(self._cast(x, "float32"))
        if settings["gathered_k"]:
            x = self._take(x, self.input_columns)
        if self.input_format != "fp8":
            return x if dtype == "float16" else self._cast(x, "bfloat16"), None
        if not settings["static_x_scale"]:
            return x, None
        scaled = (self._cast(x, "float32") / self.x_scale).clip(-_LARGEST_E4M3, _LARGEST_E4M3)
        # A scale that comes from x makes backward() raise, as float8 alone may not.
        return self._cast(scaled, "float8_e4m3fn"), 0 * scaled[..., :1] + self.x_scale

    def _configure(self, settings: Settings, device: Any) -> None:
        steps = "pre_quant_scale", "hadamard_block_size", "gathered_k", "static_x_scale"
        self._has_steps = any(settings[name] for name in steps)
        super()._configure(settings, device)

    @classmethod
    def _check_own(cls, settings: Settings) -> None:
        is_per_token = (
            settings["input_format"] == "fp8" and settings["weight_format"] != "fp8_block"
        )
        if settings["static_x_scale"] and not is_per_token:
            raise ValueError("static_x_scale is only for fp8 activations with one scale a token")

    @staticmethod
    def _gemms(settings: Settings) -> dict[str, tuple[Format, tuple[int, ...]]]:
        k = settings["gathered_k"] or settings["in_features"]
        n = settings["padded_n"] or settings["out_features"]
        return {"": (Format.of(*(settings[name] for name in FORMAT)), (k, n))}

    @staticmethod
    def _other_slots(settings: Settings) -> dict[str, Part | None]:
        slots = {
            "x_scale": ("static_x_scale", 1, "float32"),
            "pre_quant_scale": ("pre_quant_scale", settings["in_features"], "float32"),
            "input_columns": ("gathered_k", settings["gathered_k"], "int32"),
            "output_columns": ("padded_n", settings["out_features"], "int32"),
        }
        return {
            name: Part((size,), dtype) if settings[needs] else None
            for name, (needs, size, dtype) in slots.items()
        }

    @classmethod
    def _first_version(cls, given: Mapping[str, Any], ours: Settings | None) -> Settings:
        """Only the tensors' shapes tell its settings."""
        if ours is None:
            weight, scale = state.entry(given, "weight"), state.entry(given, "scale")
            if weight.ndim != 2 or scale.ndim not in (1, 2):
                raise ValueError(
                    f"weight is {list(weight.shape)} and scale {list(scale.shape)}, "
                    "but they must be [N/2,K], and [N] or [groups,N]"
                )
            sizes = {"in_features": weight.shape[1], "out_features": scale.shape[-1]}
            ours = sizes | {"groupsize": -1, "bias": "bias" in given}
        stated = {name: ours[name] for name in (*cls._SIZES, "groupsize", "bias")}
        if "scale" not in given:
            return stated | {"scale_dtype": ours["scale_dtype"]}
        # Groupsizes that give one count of groups give one result, as each covers all of K.
        k, groups = stated["in_features"], list(given["scale"].shape[:-1])
        known = stated["groupsize"], 128, 64, 32
        fitting = (it for it in known if it > 0 and [-(-k // it)] == groups)
        return stated | {"groupsize": next(fitting, -1)}


class Fp8LinearLayer(LinearLayer):
    _ONLY_FP8 = True

    @classmethod
    def from_linear(  # type: ignore[override]
        cls: type[_Layer], linear: Any, groupsize: int | None = None, *, method: str = "mse"
    ) -> _Layer:
        """A copy of the framework's own linear layer in int4, by default in groups of 128."""
        options: Any = {"groupsize": groupsize, "input_format": "fp8", "method": method}
        return super().from_linear(linear, **options)
