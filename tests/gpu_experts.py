"""An MLP or a MoE layer on random weights of any packing, checked against float64 on the GPU."""

import numpy as np
from gpu_gemms import Rows, Weight
from gpu_tensors import DEVICE, gpu, stream, torch
from quantized_checks import bound

from paddle_tune import _core

GATES = {
    "silu": {},
    "clamped": {"alpha": 1.702, "limit": 1.5, "up_offset": 1.0},
    "gelu": {"gate": "gelu"},
    "gelu_tanh": {"gate": "gelu_tanh"},
}


def gated(both, gate="silu", alpha=1.0, limit=np.inf, up_offset=0.0):
    gates, ups = both.chunk(2, -1)
    gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit) + up_offset
    if gate == "silu":
        return gates * torch.sigmoid(alpha * gates) * ups
    approximate = "tanh" if gate == "gelu_tanh" else "none"
    return torch.nn.functional.gelu(gates, approximate=approximate) * ups


class Experts:
    def __init__(self, rng, variant, count, hidden, inner, bias=True, **activation):
        self.rng, self.variant, self.activation = rng, variant, activation
        self.count, self.hidden = count, variant.whole_k(hidden)
        self.dtype, inner = getattr(torch, variant.dtype), variant.whole_k(inner)
        sizes = {"gate_up": (2 * inner, self.hidden), "down": (self.hidden, inner)}
        self.weights, self.biases = {}, {}
        for name, (n, k) in sizes.items():
            self.weights[name] = Weight(rng, variant, count, n, k, size=k**-0.5)
            if bias:
                self.biases[name] = gpu(rng.normal(0, 0.3, (count, n))).to(self.dtype)
        # Two GEMMs, and three roundings to x's dtype or two to e4m3.
        self.bound = 0.08 if variant.takes_fp8 else 3 * bound(variant, variant.dtype)

    def x(self, rows):
        return gpu(self.rng.normal(size=(rows, self.hidden))).to(self.dtype)

    def exact(self, x, expert):
        def times(rows, name):
            product = rows @ self.weights[name].values[expert]
            return product + self.biases[name][expert] if self.biases else product

        return times(gated(times(x.double(), "gate_up"), **self.activation), "down")

    def arguments(self, layout, out):
        named = {"out": out, "stream": stream()}
        for name, weight in self.weights.items():
            named |= weight.arguments(layout, f"{name}_")
        for name, bias in self.biases.items():
            named[f"{name}_bias"] = bias[0] if layout == "dense" else bias
        return named | self.activation

    def mlp_error(self, layout, counts, dtype=None):
        rows, x = Rows(layout, counts), self.x(sum(counts))
        out = torch.full((*rows.shape, self.hidden), np.nan, device=DEVICE).to(dtype or self.dtype)
        named = self.arguments(layout, out) | rows.arguments()
        _core.quantized_mlp(x=rows.padded(x, self.dtype), **named)
        return rows.errors(out[None], rows.by_expert(x, self.exact)).item()

    def tokens(self, count, top_k, ids=np.int32):
        """Some ids are no expert's, and some tokens name an expert twice."""
        chosen = self.rng.integers(-1, self.count + 1, (count, top_k), ids)
        chosen[:, 0] = self.rng.integers(0, self.count, count)
        weights = self.rng.uniform(0.1, 1, (count, top_k)).astype(np.float32)
        return [self.x(count), gpu(chosen), gpu(weights)]

    def moe(self, tokens, out=None, **options):
        out = torch.full_like(tokens[0], np.nan) if out is None else out
        named = dict(zip(("x", "topk_ids", "topk_weights"), tokens, strict=True))
        _core.quantized_moe(**named, **self.arguments("offsets", out), **options)
        return out

    def moe_error(self, tokens, out):
        x, ids, weights = tokens
        expected = sum(
            self.exact(x, expert) * (weights.double() * (ids == expert)).sum(1, keepdim=True)
            for expert in range(self.count)
        )
        return Rows("dense", [len(x)]).errors(out[None], expected).item()
