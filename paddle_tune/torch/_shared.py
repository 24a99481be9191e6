"""The shared ops, on torch tensors."""

import torch

from paddle_tune.frontend.ops import Ops
from paddle_tune.torch._kernels import TORCH
from paddle_tune.torch._library import call


class _TorchOps(Ops[torch.Tensor]):
    def __init__(self) -> None:
        super().__init__(TORCH)
        self.call = call

    def _as_stored(self, b: torch.Tensor) -> tuple[torch.Tensor, bool]:
        if b.ndim == 2 and b.stride() == (1, b.shape[0]) and b.numel() > 1:
            return b.t(), True
        return b, False


shared = _TorchOps()
