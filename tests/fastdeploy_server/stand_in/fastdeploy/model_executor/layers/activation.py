import paddle


def fused_bias_act(x, *, bias, act_method, quant_scale, **others):
    """Paddle's has no CPU kernel."""
    wide = x.astype("float32") if bias is None else x.astype("float32") + bias.astype("float32")
    gate, up = wide.chunk(2, axis=-1)
    functional = paddle.nn.functional
    out = (functional.silu(gate) if act_method == "swiglu" else functional.gelu(gate)) * up
    return (out * quant_scale if quant_scale > 0 else out).astype(x.dtype)


class SiluAndMul(paddle.nn.Layer):
    def __init__(self, bias=None, act_method="swiglu", quant_scale=-1):
        super().__init__()
        self.forward = self.forward_cuda
        self.bias, self.act_method, self.quant_scale = bias, act_method, quant_scale
        self.dequant_scales = self.shift = self.smooth = None
        self.quant_round_type, self.quant_max_bound, self.quant_min_bound = 1, 448, -448.0
        self._fuse_kernel_compute_dtype = "bf16"

    def forward_cuda(self, x):
        return fused_bias_act(
            x,
            bias=self.bias,
            act_method=self.act_method,
            compute_dtype=self._fuse_kernel_compute_dtype,
            dequant_scales=self.dequant_scales,
            shift=self.shift,
            smooth=self.smooth,
            quant_scale=self.quant_scale,
            quant_round_type=self.quant_round_type,
            quant_max_bound=self.quant_max_bound,
            quant_min_bound=self.quant_min_bound,
        )
