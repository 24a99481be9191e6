"""What the dispatch and combine ops and DeepEP hand over, in NumPy. Unused memory is poisoned."""

import numpy as np
from paddle_tensors import array, tensor
from reference import E4M3


class Routing:
    def __init__(self, layer, logits):
        self.layer, self.first = layer, layer.expert_id_offset
        scores = np.exp(array(logits).astype(np.float64))
        chosen = np.argsort(-scores, axis=1)[:, : layer.top_k]
        weights = np.take_along_axis(scores, chosen, axis=1)
        weights /= weights.sum(axis=1, keepdims=True)
        local = np.arange(layer.num_local_experts)[:, None, None]
        self.experts, self.tokens, slots = np.nonzero(chosen - self.first == local)
        self.weights, self.token_count = weights[self.tokens, slots], len(scores)
        self.counts = np.bincount(self.experts, minlength=layer.num_local_experts)

    def _quantize(self, x, in_scales):
        rows = array(x).astype(np.float32)[self.tokens]
        if in_scales is not None:
            return np.clip(448 * in_scales[self.experts, None] * rows, -448, 448).astype(E4M3), None
        d = np.abs(rows).max(axis=1)
        return (rows * (440 / d[:, None])).astype(E4M3), d

    def sort(self, x, in_scale):
        rows, d = self._quantize(x, None if in_scale is None else array(in_scale))
        self.places = np.arange(len(rows))
        totals = np.cumsum(self.counts)
        return tensor(rows), tensor(totals), tensor(self.experts), None if d is None else tensor(d)

    def low_latency_dispatch(self, x, all_scales):
        rows, d = self._quantize(x, None if all_scales is None else array(all_scales)[self.first :])
        per_rank = self.layer.fd_config.model_config.num_max_dispatch_tokens_per_rank
        shape = len(self.counts), self.layer.ep_size * per_rank
        starts = np.cumsum(self.counts) - self.counts
        self.places = self.experts, np.arange(len(rows)) - starts[self.experts]
        received = np.full((*shape, rows.shape[1]), np.nan, E4M3)
        received[self.places] = rows
        if d is not None:
            scales = np.full((*shape, 1), np.nan, np.float32)
            scales[self.places] = d[:, None]
        return tensor(received), tensor(self.counts), None if d is None else tensor(scales)

    def combine(self, ffn_out):
        assert array(ffn_out).dtype.name == "bfloat16"
        out = np.zeros((self.token_count, self.layer.hidden_size), np.float32)
        rows = array(ffn_out)[self.places].astype(np.float32)
        np.add.at(out, self.tokens, rows * self.weights[:, None])
        return tensor(out)
