"""FastDeploy's w4afp8 expert method, on our grouped GEMMs. Routing and DeepEP stay its own.

It hands over e4m3 rows sorted by expert: 448 x / c where c is the expert's calibrated absmax
(static), or 440 x / d with each row's absmax d (dynamic). Constant factors go into the weights'
scales when they load.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from paddle_tune import ops
from paddle_tune.checkpoint.folder import naming
from paddle_tune.errors import InputError, excerpt
from paddle_tune.fastdeploy import weights
from paddle_tune.fastdeploy.interface import Interface
from paddle_tune.ops._paddle import Tensor, paddle

_GATE_UP, _DOWN = "up_gate_proj", "down_proj"
_STATIC_MAX, _DYNAMIC_MAX = 448.0, 440.0


class ExpertMethod:
    """Comes before FastDeploy's class among the bases of the one that takes its place."""

    fastdeploy: ClassVar[Interface]

    def create_weights(self, layer: Any, **extra_weight_attrs: Any) -> None:
        weights.check_layer(layer, _name(layer), *_sizes(layer).values())
        if layer.with_bias or layer.activation != "swiglu":
            raise InputError(
                f"{_name(layer)} have a bias or the activation {excerpt(layer.activation)}, but "
                "w4afp8 is for plain swiglu; choose another moe_quant_type"
            )
        if layer.is_quantized and weights.streams_weights(layer):
            raise InputError(
                "the default_v1 loader does not read stored w4afp8 experts; give --load-choices "
                "default, or for a 16-bit checkpoint just --quantization w4afp8"
            )
        self._is_transposed = extra_weight_attrs.get("model_format") == "torch"
        self._groupsizes: dict[str, int] = {}  # Of the projections that have been loaded.
        self._hadamard_size = _hadamard_size(layer)
        super().create_weights(layer, **extra_weight_attrs)  # type: ignore[misc]
        self._is_static = hasattr(layer, f"{_GATE_UP}_in_scale")

    def process_prequanted_weights(
        self, layer: Any, state_dict: Any, is_rearrange: bool = False
    ) -> None:
        self._load(layer, state_dict, is_permuted=True, is_rearrange=is_rearrange)

    def process_loaded_weights(self, layer: Any, state_dict: Any) -> None:
        self._load(layer, state_dict, is_permuted=False, is_rearrange=False)

    def process_weights_after_loading(self, layer: Any) -> None:
        """The default_v1 loader calls this again and again, as the 16-bit parameters fill."""
        for projection in _GATE_UP, _DOWN:
            stack = getattr(layer, f"{projection}_weight")
            if self.fastdeploy.weight_fully_copied(stack):
                self._quantize(layer, projection, stack, self._is_transposed)
                self.fastdeploy.free_tensor(stack)

    def compute_ffn(
        self,
        layer: Any,
        permute_input: Tensor,
        token_nums_per_expert: Tensor,
        expert_idx_per_token: Tensor,
        used_in_ep_low_latency: bool = False,
        estimate_total_token_nums: int = -1,
        dequant_scale: Tensor | None = None,
        max_tokens_per_expert: Tensor | None = None,
    ) -> Tensor:
        """Rows [R,H] with running totals, or in EP decode [E,P,H] with counts, to bfloat16.

        Every step treats each row on its own, so whatever the unused rows hold stays in them.
        """
        if len(self._groupsizes) < 2:
            raise RuntimeError(f"{_name(layer)} were not all loaded; check the checkpoint's keys")
        if dequant_scale is None and not self._is_static:
            raise ValueError(f"{_name(layer)} have no static scales, and got no dequant_scale")
        gemm: Any
        if used_in_ep_low_latency:
            # The estimate counts this rank's rows, and a rank receives about as many as it sends.
            experts, capacity, _ = permute_input.shape
            expected_m = min(max(-(-estimate_total_token_nums // experts), 1), capacity)
            gemm = partial(
                ops.fp8int4_grouped_gemm_masked, counts=token_nums_per_expert, expected_m=expected_m
            )
        else:
            gemm = partial(ops.fp8int4_grouped_gemm, offsets=token_nums_per_expert)

        x_scale = None
        if dequant_scale is not None and not self._is_static:
            x_scale = dequant_scale.squeeze(-1) if dequant_scale.ndim == 3 else dequant_scale
        gate_up = gemm(
            permute_input,
            layer.up_gate_proj_weight,
            layer.up_gate_proj_weight_scale,
            x_scale=x_scale,
            groupsize=self._groupsizes[_GATE_UP],
        )
        hidden, hidden_scale = self._activate(layer, gate_up, expert_idx_per_token)
        out: Tensor = gemm(
            hidden,
            layer.down_proj_weight,
            layer.down_proj_weight_scale,
            x_scale=hidden_scale,
            groupsize=self._groupsizes[_DOWN],
        )
        return out

    def _activate(
        self, layer: Any, gate_up: Tensor, expert_of_row: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """SwiGLU, the Hadamard step and the quantiser."""
        if self._hadamard_size == 1 and not self._is_static:
            return ops.swiglu_fp8(gate_up)
        hidden = paddle.nn.functional.swiglu(gate_up.astype(self._hadamard.dtype))
        if self._hadamard_size > 1:
            runs = hidden.reshape([-1, self._hadamard_size])
            shape = [*gate_up.shape[:-1], layer.moe_intermediate_size]
            hidden = paddle.matmul(runs, self._hadamard).reshape(shape)
        if not self._is_static:
            return ops.quantize_fp8(hidden)
        if gate_up.ndim == 3:
            factor = layer.down_proj_in_factor.unsqueeze(-1)
        else:  # A row of padding may name any expert.
            experts = expert_of_row.clip(0, layer.num_local_experts - 1)
            factor = paddle.index_select(layer.down_proj_in_factor, experts)
        scaled = (hidden.astype("float32") * factor).clip(-_STATIC_MAX, _STATIC_MAX)
        return scaled.astype("float8_e4m3fn"), None

    def _load(self, layer: Any, state_dict: Any, *, is_permuted: bool, is_rearrange: bool) -> None:
        state_dict = dict(state_dict) if isinstance(state_dict, list) else state_dict
        keys = [_key(layer, projection, "weight") for projection in (_GATE_UP, _DOWN)]
        *stacks, local, everyone = layer.load_experts_weight(state_dict, *keys, is_rearrange)

        def fetch(projection: str, kind: str, expert: int) -> Tensor:
            key = _key(layer, projection, kind).format(expert)
            folder = layer.fd_config.model_config.model
            return self.fastdeploy.get_tensor(state_dict.get(key, key), folder)

        def store_in_scales(name: str, projection: str, experts: Sequence[int]) -> None:
            """1 / c, with which FastDeploy quantises the rows."""
            values = [fetch(projection, "in_scale", it).astype("float32").item() for it in experts]
            stored = np.array(values, np.float32)
            weights.store(layer, name, stored if is_permuted else 1 / stored)

        for projection, stack in zip((_GATE_UP, _DOWN), stacks, strict=True):
            if not layer.is_quantized:
                self._quantize(layer, projection, stack, is_transposed=False)
                continue
            parts = []
            for expert, weight in zip(local, stack, strict=True):
                tensors = {
                    "quant_weight": weight,
                    "weight_scale": fetch(projection, "weight_scale", expert),
                }
                if self._is_static:
                    tensors["activation_scale"] = fetch(projection, "in_scale", expert)
                with naming(_key(layer, projection, "weight").format(expert)):
                    parts.append(
                        weights.converted(tensors, *_sizes(layer)[projection], is_permuted)
                    )
            if len({part.variant for part in parts}) > 1:
                raise InputError(f"{_name(layer)} differ in their {projection}'s group size")
            scales = [it.scale if it.x_scale is None else it.scale * it.x_scale for it in parts]
            stacked = np.stack([part.weight for part in parts]), np.stack(scales)
            self._store(layer, projection, *stacked, parts[0].variant.groupsize)
            if self._is_static:
                store_in_scales(f"{projection}_in_scale", projection, local)
        if self._is_static:
            factor = _STATIC_MAX * layer.down_proj_in_scale.unsqueeze(-1)
            weights.store(layer, "down_proj_in_factor", factor)
            if layer.ep_size > 1:
                store_in_scales(f"{_GATE_UP}_in_scale_all_experts", _GATE_UP, everyone)

    def _quantize(self, layer: Any, projection: str, stack: Any, is_transposed: bool) -> None:
        rotation = self._hadamard_size if projection == _DOWN else 1
        parts = []
        for expert in range(layer.num_local_experts):
            w = stack[expert].T if is_transposed else stack[expert]
            with naming(f"{layer.layer_idx}'s {projection}"):
                parts.append(weights.quantized(w, *_sizes(layer)[projection], rotation))
        weight, scale = (paddle.stack(it) for it in zip(*parts, strict=True))
        self._store(layer, projection, weight, scale, weights.GROUPSIZE)

    def _store(self, layer: Any, projection: str, weight: Any, scale: Any, groupsize: int) -> None:
        if projection == _GATE_UP and not self._is_static:
            scale = scale / _DYNAMIC_MAX
        weights.store(layer, f"{projection}_weight", weight)
        weights.store(layer, f"{projection}_weight_scale", scale)
        if not self._groupsizes:
            # CPU Paddle has neither SwiGLU nor matmul in bfloat16.
            dtype = "float32" if paddle.get_device() == "cpu" else "bfloat16"
            self._hadamard = paddle.to_tensor(weights.hadamard(self._hadamard_size)).astype(dtype)
        self._groupsizes[projection] = groupsize


def _name(layer: Any) -> str:
    return f"layer {layer.layer_idx}'s experts"


def _sizes(layer: Any) -> dict[str, tuple[int, int]]:
    """Each projection's N and K."""
    hidden, intermediate = layer.hidden_size, layer.moe_intermediate_size
    return {_GATE_UP: (2 * intermediate, hidden), _DOWN: (hidden, intermediate)}


def _key(layer: Any, projection: str, kind: str) -> str:
    """A tensor's name in the checkpoint, with {} for the expert."""
    entry = f"{projection}_expert_{kind}_key"
    if not layer.weight_key_map.get(entry):
        raise InputError(
            f"{_name(layer)} have no {entry}, so this model cannot load them as w4afp8 from a "
            "state dict; serve its 16-bit checkpoint with --load-choices default_v1"
        )
    return str(layer.weight_key_map[entry])


def _hadamard_size(layer: Any) -> int:
    size = getattr(layer.moe_quant_config, "hadamard_block_size", 128)
    if not isinstance(size, int) or size < 1 or size & (size - 1):
        raise InputError(f"hadamard_block_size is {excerpt(size)}; give a power of two")
    fitting = math.gcd(size, layer.moe_intermediate_size)
    if fitting != size and layer.is_quantized:  # Otherwise we rotate the weights ourselves.
        raise InputError(
            f"{_name(layer)} are stored with hadamard_block_size {size}, which does not divide "
            f"a rank's {layer.moe_intermediate_size} channels; use a smaller tensor parallel size"
        )
    return fitting
