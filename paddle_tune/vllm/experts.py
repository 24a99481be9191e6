"""vLLM's routed experts, on QuantizedMoE. vLLM routes, runs shared experts and sums the ranks."""

import re
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from paddle_tune.checkpoint.activation import Activation
from paddle_tune.checkpoint.experts import plan_experts
from paddle_tune.torch.nn import QuantizedMoE
from paddle_tune.vllm.source import NotServed, Source, add_sinks, or_not_served, refuse_new_weights


class PaddleTuneMoEMethod(FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, source: Source, layer: Any, name: str) -> None:
        super().__init__(moe := layer.moe_config)
        self._source, self._name = source, name
        _check_mode(layer)
        parallel = moe.moe_parallel_config
        tp, ep = parallel.tp_size, parallel.ep_size
        self._share = {"tp": tp, "ep": ep, "rank": parallel.ep_rank * tp + parallel.tp_rank}
        with or_not_served():
            plan = plan_experts(source.checkpoint, name, tp, ep)
        if plan.activation != (theirs := _activation(layer)):
            raise NotServed(f"vLLM computes {theirs}, but the checkpoint says {plan.activation}")

        total, hidden = len(plan.experts), moe.hidden_dim
        count = total // ep
        local = [it - parallel.ep_rank * count for it in range(total)]
        expert_map = layer.expert_map_manager.expert_map
        held = list(range(total)) if expert_map is None else expert_map.tolist()
        is_same_count = (moe.num_experts, moe.num_local_experts * ep) == (total, total)
        if not is_same_count or held != [it if 0 <= it < count else -1 for it in local]:
            raise NotServed(f"the ranks do not hold equal, consecutive runs of its {total} experts")
        if any(it[-1].n != hidden for it in plan.experts if isinstance(it, list)):
            raise NotServed(f"vLLM's hidden size, {hidden}, is not that of the stored experts")
        for variant, width in plan.shares.values():
            self.format = source.format_of(
                variant, [(2 * width, hidden), (hidden, width)], "offsets"
            )

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        def offer(*_: Any, **__: Any) -> bool:
            refuse_new_weights(layer)
            return True

        tensors = self._source.checkpoint.tensors.starting_with(f"{self._name}.")
        one_of_each = {it.rpartition(".")[2]: it for it in tensors}.values()
        names = set()
        for end in {end for it in one_of_each for end in self._source.parameter_names(it)}:
            end = re.sub(r"^(w13|w2|gate_up_proj|down_proj)_?", "", end)
            # Models differ in whether "weight" comes before the stored suffix.
            stems = "w13", "w2", "w13_weight", "w2_weight"
            names |= {f"{stem}_{end}".removesuffix("_") for stem in stems}
        add_sinks(layer, names, offer)
        self._read = self._source.reader(
            QuantizedMoE, self._source.checkpoint, self._name, self._share
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        refuse_new_weights(layer)
        layer.paddle_tune = self._read()

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: Any,
    ) -> Any:
        return layer.paddle_tune(x, topk_ids, topk_weights)


def _check_mode(layer: Any) -> None:
    moe = layer.moe_config
    parallel = moe.moe_parallel_config
    exchanges_tokens = max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1
    for is_on, mode in (
        (exchanges_tokens, "data, context or sequence parallelism"),
        (parallel.enable_eplb, "load balancing"),
        (moe.is_lora_enabled, "LoRA"),
        (layer.apply_router_weight_on_input, "a router that weights their input"),
        (getattr(moe, "require_partial_expert_execution", False), "substituted experts"),
    ):
        if is_on:
            raise NotServed(f"paddle_tune's experts do not run with {mode}")


def _activation(layer: Any) -> Activation:
    """What vLLM's model asks for, in the reader's terms."""
    name, alpha, beta = layer.activation.value, layer.swiglu_alpha, layer.swiglu_beta
    limit = layer.swiglu_limit or None
    if name == "swigluoai" or (name == "swigluoai_uninterleave" and beta == 1):
        return Activation("swigluoai", alpha or 1.702, limit or 7.0)
    if name == "silu" and not beta:
        name = "swiglu"
    return Activation(name, alpha or 1.0, limit)
