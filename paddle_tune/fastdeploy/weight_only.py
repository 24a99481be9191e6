"""wint4 and wint8. FastDeploy's own quantisers choose the values, and we only repack them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from paddle_tune import ops
from paddle_tune.checkpoint.folder import naming
from paddle_tune.errors import InputError, excerpt
from paddle_tune.fastdeploy.dense import DenseMethod
from paddle_tune.fastdeploy.experts import (
    GATE_UP,
    PROJECTIONS,
    ExpertMethod,
    Fetch,
    Limits,
    name_of,
    routing_of,
    shapes_of,
)
from paddle_tune.fastdeploy.method import Method, dtype_name, streams_weights
from paddle_tune.frontend.gemm import Operand
from paddle_tune.ops._paddle import Tensor, paddle, traced_whole
from paddle_tune.ops._shared import shared
from paddle_tune.weights import Format, QuantizedWeight

_BITS = {"weight_only_int4": 4, "weight_only_int8": 8}
_MACHETE_TYPES = {4: "uint4b8", 8: "uint8b128"}
_ACTIVATIONS = {"swiglu": ops.Swiglu(), "swigluoai": ops.Swiglu(1.702, 7.0, 1.0)}
_RUN = 64  # Paddle's layout interleaves channels in runs of this many values of K.


class _WeightOnly(Method):
    @property
    def _bits(self) -> int:
        return _BITS[self.quant_config.algo]

    def _format(self, layer: Any) -> Format:
        return Format.of(f"int{self._bits}", "16bit", -1)

    def _why_unsupported(self, layer: Any, *shapes: tuple[int, int]) -> str | None:
        if self.quant_config.algo not in _BITS:
            return f"its algo is {excerpt(self.quant_config.algo)}"
        if (dtype := dtype_name(layer._dtype)) not in ("bfloat16", "float16"):
            return f"its activations are {dtype}"
        for k, n in shapes:
            if k % _RUN:
                return f"K={k} is no multiple of {_RUN}"
            if reason := self._format(layer).why_unsupported((k, n)):
                return reason
        return None

    def _packed(self, layer: Any, q: Tensor, scales: Tensor) -> QuantizedWeight:
        """Integers [N,K] and their scales [N,G], which FastDeploy keeps in the model's dtype."""
        return ops.QuantizedWeight.pack(
            q.astype("int8"),
            scales.astype(layer._dtype),
            weight_format=f"int{self._bits}",
            groupsize=self._format(layer).groupsize,
            input_format="16bit",
            device="cpu",
        )

    def _unpacked(self, stored: Tensor, scale: Tensor, k: int, n: int) -> tuple[Tensor, Tensor]:
        """What Paddle's weight_quantize returns, as the arguments of `_packed`."""
        found = dtype_name(stored.dtype), list(stored.shape), list(scale.shape)
        wanted = "int8", [n * self._bits // 8, k], [n]
        if found != wanted:
            message = "{} {} with scales {}".format
            raise InputError(
                f"it is stored as {message(*found)}, but {self.quant_config.algo} needs "
                f"{message(*wanted)}; serve the checkpoint with the quantisation and the tensor "
                "parallel size that it was made for"
            )
        return _integers(stored, self._bits), scale.unsqueeze(1)


class PerChannelLinear(_WeightOnly, DenseMethod):
    def _why_not_served(self, layer: Any) -> str | None:
        return self._why_unsupported(layer, layer.weight_shape) or _why_unreadable(
            self.fastdeploy.weight_quantize,
            self.quant_config.algo,
            self.quant_config.weight_only_linear_arch,
        )

    def _create_weights(self, layer: Any, attributes: dict[str, Any]) -> None:
        if self.quant_config.is_checkpoint_bf16 or not streams_weights(layer):
            super()._create_weights(layer, attributes)
            return
        if attributes.get("output_dim") is False:
            _refuse_slicing(
                layer, layer.prefix, layer.fd_config.parallel_config.tensor_parallel_size
            )
        self._weight, shape = None, list(layer.weight_shape)
        self._create_their_weights(layer, attributes)
        layer.weight_shape = shape

    def _quantize(self, layer: Any, w: Tensor) -> QuantizedWeight:
        config = self.quant_config
        pair = self.fastdeploy.weight_quantize(
            w, algo=config.algo, arch=config.weight_only_linear_arch
        )
        return self._packed(layer, *self._unpacked(*pair, *layer.weight_shape))

    def process_prequanted_weights(
        self, layer: Any, state_dict: Any, is_rearrange: bool = False
    ) -> None:
        keys = layer.weight_key, layer.weight_scale_key
        self._convert(layer, *(self.fastdeploy.get_tensor(state_dict.pop(key)) for key in keys))

    def process_weights_after_loading(self, layer: Any) -> None:
        """For stored weights, default_v1 calls this once the whole checkpoint has been read."""
        if self.quant_config.is_checkpoint_bf16:
            super().process_weights_after_loading(layer)
        elif self._weight is None:
            self._convert(layer, *_filled(layer, layer.prefix, "weight"))

    def _convert(self, layer: Any, stored: Tensor, scale: Tensor) -> None:
        with naming(layer.prefix):
            weight = self._packed(layer, *self._unpacked(stored, scale, *layer.weight_shape))
        self._store(layer, weight)


class GroupedLinear(_WeightOnly, DenseMethod):
    """In Machete's place. Layers share one quant_config, so its group_size is only the last's."""

    def _why_not_served(self, layer: Any) -> str | None:
        return self._why_unsupported(layer, layer.weight_shape)

    def _format(self, layer: Any) -> Format:
        groupsize = self.fastdeploy.machete_groupsize(layer.weight_shape[0])
        return Format.of(f"int{self._bits}", "16bit", groupsize)

    def _quantize(self, layer: Any, w: Tensor) -> QuantizedWeight:
        groupsize, quant_type = self._format(layer).groupsize, _MACHETE_TYPES[self._bits]
        codes, scales = self.fastdeploy.machete_quantize(w, groupsize, quant_type)
        return self._packed(layer, (codes - 2 ** (self._bits - 1)).T, scales.T)


class Experts(_WeightOnly, ExpertMethod):
    def _why_not_served(self, layer: Any) -> str | None:
        if layer.with_bias and not streams_weights(layer):
            raise InputError(
                f"the default loader drops the biases of {name_of(layer)}; "
                "give --load-choices default_v1"
            )
        if streams_weights(layer) and not self.quant_config.is_checkpoint_bf16:
            _refuse_slicing(layer, name_of(layer), layer.tp_size)
            if layer.fd_config.quant_config.is_checkpoint_bf16:
                return "default_v1 does not say when experts that alone are stored are complete"
        if layer.activation not in _ACTIVATIONS:
            return f"their activation is {excerpt(layer.activation)}"
        if layer.with_bias and layer.ep_size > 1:
            return "FastDeploy does not share out their biases under expert parallelism"
        return self._why_unsupported(layer, *shapes_of(layer).values()) or _why_unreadable(
            self.fastdeploy.weight_quantize, self.quant_config.algo, None
        )

    def _quantize(self, layer: Any, projection: str, w: Tensor) -> QuantizedWeight:
        stored, scale = self.fastdeploy.weight_quantize(w, algo=self.quant_config.algo)
        return self._convert(layer, projection, stored, lambda _: scale)

    def _convert(
        self, layer: Any, projection: str, weight: Tensor, fetch: Fetch
    ) -> QuantizedWeight:
        q, scale = self._unpacked(weight, fetch("weight_scale"), *shapes_of(layer)[projection])
        if projection == GATE_UP and layer.activation == "swigluoai":
            q, scale = _gate_first(q.T).T, _gate_first(scale.T).T
        return self._packed(layer, q, scale)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.quant_config.is_checkpoint_bf16:
            super().process_weights_after_loading(layer)
        elif not self._operands:
            for projection in PROJECTIONS:
                stored, scales = _filled(layer, name_of(layer), f"{projection}_weight")
                experts = [
                    self._convert(
                        layer, projection, stored[it], {"weight_scale": scales[it]}.__getitem__
                    )
                    for it in range(layer.num_local_experts)
                ]
                self._store(layer, projection, experts)

    def compute_ffn(
        self,
        layer: Any,
        permute_input: Tensor,
        token_nums_per_expert: Tensor,
        expert_idx_per_token: Tensor | None,
        used_in_ep_low_latency: bool = False,
        estimate_total_token_nums: int = -1,
        dequant_scale: Tensor | None = None,
        max_tokens_per_expert: Tensor | None = None,
    ) -> Tensor:
        biases = (
            (layer.up_gate_proj_bias, layer.down_proj_bias) if layer.with_bias else (None, None)
        )
        batch = estimate_total_token_nums, self._limits
        return _feed_forward(
            permute_input,
            token_nums_per_expert,
            batch,
            self._loaded(layer),
            biases,
            layer.activation,
        )


@traced_whole
def _feed_forward(
    rows: Tensor,
    tokens: Tensor,
    batch: tuple[Any, Limits],
    weights: tuple[Operand, Operand],
    biases: tuple[Any, Any],
    activation: str,
) -> Tensor:
    if activation == "swigluoai" and biases[0] is not None:  # No hook follows a bias's load.
        biases = _gate_first(biases[0]), biases[1]
    routing, dtypes = routing_of(rows, tokens, *batch), (shared.result_dtype(rows),) * 2
    return shared.feed_forward(
        rows, *weights, biases, None, routing, _ACTIVATIONS[activation], dtypes
    )


def _gate_first(channels: Tensor) -> Tensor:
    """[...,2I], where FastDeploy's swigluoai alternates between gate and up."""
    rows, n = channels.shape
    return channels.reshape([rows, n // 2, 2]).transpose([0, 2, 1]).reshape([rows, n])


def _integers(stored: Tensor, bits: int) -> Tensor:
    """The values [N,K] in Paddle's layout for sm_80 and later, computed where they lie.

    The runs of c channels take turns, where c is 4 for 4 bits and 2 for 8. Within each 8c values
    of a run, value 8i + j lies at place cj + i. A code is its value plus half the range.
    """
    codes, k, c = stored.astype("int32") % 256, stored.shape[1], 16 // bits
    if bits == 4:
        codes = paddle.stack([codes % 16, codes // 16], axis=-1)
    codes = codes.reshape([-1, k // _RUN, c, _RUN // (8 * c), 8, c]).transpose([0, 2, 1, 3, 5, 4])
    return codes.reshape([-1, k]) - 2 ** (bits - 1)


@cache
def _why_unreadable(quantize: Callable[..., Any], algo: str, arch: int | None) -> str | None:
    """Paddle's layout depends on its version and the card, so known values go through it once."""
    largest = 2 ** (_BITS[algo] - 1) - 1
    q = np.random.default_rng(0).integers(-largest, largest + 1, (64, 2 * _RUN))
    q[:, 0] = largest
    stored, _ = quantize(paddle.to_tensor(q.T.astype(np.float16)), algo=algo, arch=arch)
    is_known = list(stored.shape) == [len(q) * _BITS[algo] // 8, q.shape[1]]
    if is_known and np.array_equal(_integers(stored, _BITS[algo]).numpy(), q):
        return None
    return "Paddle's weight_quantize gives a layout that paddle_tune does not know"


def _refuse_slicing(layer: Any, name: str, tp_size: int) -> None:
    if tp_size > 1 and not getattr(layer.fd_config.load_config, "is_pre_sharded", False):
        raise InputError(
            f"default_v1 would cut the stored weights of {name} along K, which scrambles them; "
            "serve a checkpoint that is split for each rank already, or the 16-bit one"
        )


def _filled(layer: Any, name: str, weight: str) -> tuple[Tensor, Tensor]:
    """The stored weight and scale that default_v1 has put into FastDeploy's parameters."""
    pair = getattr(layer, weight), getattr(layer, f"{weight}_scale")
    if not all(it._is_initialized() for it in pair):
        raise InputError(f"the checkpoint has no {weight} or {weight}_scale for {name}")
    return pair
