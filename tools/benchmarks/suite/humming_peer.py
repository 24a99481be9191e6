"""Humming, on our own codes and scales, with its own choice of kernel."""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from humming import ops
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.transform import prepare_layer_config
from humming.tune import get_heuristics_config

from . import timing
from .cases import Case
from .int4_weights import two_to_a_byte
from .mxfp4_weights import FourBitWeights, Mxfp4Weights, weights_of

_SWIGLU = {"activation_type": "binary_split", "activation_impl": "a / (1.0f + __expf(-a)) * b"}
_MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
_COMMON = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128, "torch_dtype": torch.bfloat16}


def _gemm_type(case: Case) -> str:
    if not case.top_k:
        return "dense"
    return "grouped_masked" if case.variant.endswith("_masked") else "grouped_contiguous"


def _empty_layer(case: Case, n: int, k: int, device: str) -> Any:
    int4 = {"dtype": "int4", "group_size": max(case.groupsize, 0)}
    with torch.device(device):
        return HummingLayer(
            n,
            k,
            weight_config=dict(_MXFP4) if case.has_mxfp4 else int4,
            input_config={"dtype": "float8e4m3"},
            num_experts=case.groups if case.top_k else None,
            **_COMMON,
        )


def _routed_rows(case: Case) -> int:
    return case.m * (case.top_k or 1)


def _configs(layer_config: Any, case: Case, dependent: bool) -> dict[str, str]:
    """Of one kernel. Left alone, Humming would also compile those for every other M."""
    gemm_type = _gemm_type(case)
    choice = get_heuristics_config(layer_config, shape_m=_routed_rows(case), gemm_type=gemm_type)
    return {
        "compute_config": json.dumps({"gemm_type": gemm_type}),
        "tuning_config": json.dumps({**choice, "use_pdl": dependent}),
    }


@lru_cache(2)
def _loaded_layer(weights: FourBitWeights, case: Case) -> tuple[Any, list[Any]]:
    layer = _empty_layer(case, *weights.shape[1:], "cuda")
    if isinstance(weights, Mxfp4Weights):
        nibbles, scale = weights.codes(), weights.exponents.view(torch.float8_e8m0fnu)
    else:
        nibbles, scale = weights.codes() + 8, weights.scale.mT.bfloat16()
    tensors = {"weight": two_to_a_byte(nibbles).view(torch.int32), "weight_scale": scale}
    layer.load_from_tensors({name: t if case.top_k else t[0] for name, t in tensors.items()})
    layer.transform()
    return layer, timing.copies_of(layer.weight.data, layer.weight_scale.data)


class Gemm:
    def __init__(self, weights: FourBitWeights, case: Case, dependent: bool) -> None:
        self.layer, self.copies = _loaded_layer(weights, case._replace(m=0, regime=""))
        self.options: dict[str, Any] = _configs(self.layer.humming_config, case, dependent)
        if _gemm_type(case) == "grouped_masked":
            self.options["valid_shape_m"] = _routed_rows(case)

    def __call__(
        self,
        copy: int,
        x: torch.Tensor,
        x_scale: torch.Tensor,
        out: torch.Tensor,
        routing: torch.Tensor | None = None,
    ) -> None:
        """x and out are 2-D in every layout. `routing` holds offsets [E+1], or masked, counts."""
        self.layer.weight.data, self.layer.weight_scale.data = self.copies[copy % len(self.copies)]
        scale = x_scale.view(-1, 1)
        self.layer(x, outputs=out, input_scale=scale, expert_layout=routing, **self.options)


class Glue:
    """What its layers run before a GEMM. Each step gives e4m3 rows and their scales."""

    def __init__(self, case: Case, dependent: bool) -> None:
        rows, self.dependent = _routed_rows(case), dependent
        self.x = torch.empty(rows, case.k, device="cuda", dtype=timing.FP8)
        self.hidden = torch.empty(rows, case.n, device="cuda", dtype=timing.FP8)
        self.x_scale, self.hidden_scale = (torch.empty(rows, 1, device="cuda") for _ in range(2))

    def _quantise(self, x: torch.Tensor, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
        quantised, _, scales = ops.process_input(
            x,
            quant_mode="dynamic_token",
            quant_dtype="float8e4m3",
            use_pdl=self.dependent,
            **options,
        )
        return quantised, scales

    def quantise(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._quantise(x, outputs=self.x, token_scales=self.x_scale)

    def scatter(self, x: torch.Tensor, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._quantise(
            x, outputs=self.x, token_scales=self.x_scale, layout="scatter", scatter_idx=places
        )

    def swiglu(self, gate_up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._quantise(
            gate_up, outputs=self.hidden, token_scales=self.hidden_scale, **_SWIGLU
        )


def _compile_repacking(case: Case) -> None:
    small = case._replace(m=0, n=256, k=256)
    _loaded_layer(weights_of(case, 256, 256), small)


def _compile_scatter(case: Case, dependent: bool) -> None:
    x = torch.ones(1, case.k, device="cuda", dtype=torch.bfloat16)
    places = torch.arange(case.top_k, device="cuda", dtype=torch.int32)[None]
    Glue(case._replace(m=1), dependent).scatter(x, places)


def _compile_swiglu(case: Case, dependent: bool) -> None:
    gate_up = torch.ones(case.top_k, 2 * case.n, device="cuda", dtype=torch.bfloat16)
    Glue(case._replace(m=1), dependent).swiglu(gate_up)


def compile_jobs(case: Case) -> Iterator[tuple[object, Callable[[], object]]]:
    """Jobs that compile what the case will run, without its weights. Equal keys are equal jobs."""
    yield ("repack", case.groupsize, case.has_mxfp4), partial(_compile_repacking, case)
    shapes = [(2 * case.n, case.k), (case.k, case.n)] if case.op == "moe" else [(case.n, case.k)]
    for n, k in shapes:
        layer = _empty_layer(case, n, k, "meta")
        config = prepare_layer_config(
            n, k, layer.weight_schema, layer.input_schema, layer.num_experts, **_COMMON
        )
        for dependent in timing.LAUNCHES.values():
            texts = config.to_str(), *_configs(config, case, dependent).values()
            yield texts, partial(HummingKernel.prepare_kernels, *texts)
    for dependent in timing.LAUNCHES.values() if case.op == "moe" else []:
        yield ("scatter", case.k, case.top_k, dependent), partial(_compile_scatter, case, dependent)
        yield ("swiglu", case.n, dependent), partial(_compile_swiglu, case, dependent)
