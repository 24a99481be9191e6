import paddle
from fastdeploy.model_executor.ops.gpu import Routing
from fastdeploy.model_executor.utils import TensorTracker, zeros


class CutlassMoEMethod:
    def __init__(self, quant_config):
        self.quant_config = quant_config

    def compute_ffn(
        self,
        layer,
        permute_input,
        token_nums_per_expert,
        expert_idx_per_token,
        used_in_ep_low_latency=False,
        estimate_total_token_nums=-1,
        dequant_scale=None,
        max_tokens_per_expert=None,
    ):
        raise NotImplementedError

    def apply_tp(self, layer, x, gate):
        routing = Routing(layer, gate(x))
        rows, totals, experts, d = routing.sort(x, getattr(layer, "up_gate_proj_in_scale", None))
        most = paddle.to_tensor([x.shape[0]])
        return routing.combine(self.compute_ffn(layer, rows, totals, experts, False, -1, d, most))

    def apply_ep_prefill(self, layer, x, gate):
        routing = Routing(layer, gate(x))
        if not routing.counts.any():
            return paddle.zeros(x.shape)
        rows, totals, experts, d = routing.sort(x, getattr(layer, "up_gate_proj_in_scale", None))
        return routing.combine(self.compute_ffn(layer, rows, totals, experts, False, -1, d))

    def apply_ep_decode(self, layer, x, gate):
        routing = Routing(layer, gate(x))
        in_scales = getattr(layer, "up_gate_proj_in_scale_all_experts", None)
        rows, counts, d = routing.low_latency_dispatch(x, in_scales)
        experts = paddle.arange(rows.shape[0]).unsqueeze(1).tile([1, rows.shape[1]])
        estimate = x.shape[0] * layer.top_k
        return routing.combine(self.compute_ffn(layer, rows, counts, experts, True, estimate, d))


class CutlassW4A8MoEMethod(CutlassMoEMethod):
    pass


class CutlassWeightOnlyMoEMethod(CutlassMoEMethod):
    pass


class CutlassW4AFP8MoEMethod(CutlassMoEMethod):
    def create_weights(self, layer, **extra_weight_attrs):
        experts, h, i = layer.num_local_experts, layer.hidden_size, layer.moe_intermediate_size
        is_static = layer.is_quantized and not layer.moe_quant_config.moe_dynamic_quant
        is_torch = extra_weight_attrs["model_format"] == "torch"
        for name, k, n in ("up_gate_proj", h, 2 * i), ("down_proj", i, h):
            if layer.is_quantized or layer.fd_config.load_config.load_choices != "default_v1":
                weight = zeros(layer, [experts, k // 2, n], "int8")
            else:
                shape = [experts, n, k] if is_torch else [experts, k, n]
                weight = zeros(layer, shape, layer.weight_dtype)
                weight.weight_loader = extra_weight_attrs["weight_loader"]
                weight.tensor_track = TensorTracker(shape, (name == "down_proj") == is_torch)
            setattr(layer, f"{name}_weight", weight)
            if layer.is_quantized:
                shape = [experts, n] if is_static else [experts, n // 128, k // 128, 128]
                setattr(layer, f"{name}_weight_scale", zeros(layer, shape, "float32"))
            if is_static:
                setattr(layer, f"{name}_in_scale", zeros(layer, [experts], "float32"))
        if is_static and layer.ep_size > 1:
            layer.up_gate_proj_in_scale_all_experts = zeros(layer, [layer.num_experts], "float32")

    def process_prequanted_weights(self, layer, state_dict, is_rearrange=False):
        raise NotImplementedError

    def process_loaded_weights(self, layer, state_dict):
        raise NotImplementedError

    def process_weights_after_loading(self, layer):
        raise NotImplementedError
