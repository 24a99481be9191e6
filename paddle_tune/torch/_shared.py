"""The shared ops, on torch tensors."""

from collections.abc import Iterable
from dataclasses import astuple
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import GetAttrKey, register_pytree_node

from paddle_tune import _core, weights
from paddle_tune.frontend.ops import Ops
from paddle_tune.torch._kernels import DTYPES, TORCH
from paddle_tune.torch._library import call
from paddle_tune.torch._uploading import stacked_on
from paddle_tune.weights.quantized import PARTS
from paddle_tune.weights.storage import BITS, Array, Storage
from paddle_tune.weights.stored_words import StoredWords, in_plain_order


class _TorchStorage(Storage):
    name, tensor_types = TORCH.name, TORCH.tensor_types

    def dtype_of(self, tensor: torch.Tensor) -> str:
        return TORCH.dtype_names[tensor.dtype]

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        return tensor.device

    def is_strided(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_contiguous()

    def is_tracing(self) -> bool:
        return bool(torch.compiler.is_compiling() or torch._C._is_tracing())

    def bits(self, tensor: torch.Tensor) -> Array:
        dtype = self.dtype_of(tensor)
        bits = tensor.detach().resolve_neg().view(DTYPES[BITS.get(dtype, dtype)])
        return np.asarray(bits.cpu().numpy())

    def tensor(self, array: Array, device: Any = None) -> torch.Tensor:
        return torch.tensor(_bits_of(array), device=device).view(DTYPES[array.dtype.name])

    def adopted(self, array: Array, device: Any = None) -> torch.Tensor:
        return torch.as_tensor(_bits_of(array), device=device).view(DTYPES[array.dtype.name])

    def moved(self, tensor: torch.Tensor, device: Any) -> torch.Tensor:
        return tensor.to(torch.device(device))

    def viewed(self, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
        return tensor.view(DTYPES[dtype])

    def storable(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of any bits, since `torch.save` refuses one memory under two dtypes."""
        stored: torch.Tensor = super().storable(tensor)
        return stored if stored is tensor else stored.clone()

    def rounded_on_gpu(self, w: Any, packing: str, groupsize: int, method: str) -> list[Array]:
        if not (isinstance(w, torch.Tensor) and w.is_cuda and w.ndim in (2, 3) and w.numel()):
            return []
        # An expert at a time, since the op takes a contiguous copy.
        matrices = w.detach() if w.ndim == 3 else [w.detach()]
        results = [TORCH.run("round_weight", [it, packing, groupsize, method]) for it in matrices]
        stacks = (torch.stack(parts) for parts in zip(*results, strict=True))
        return [self.array("w", it if w.ndim == 3 else it[0]) for it in stacks]

    def packs_codes_on(self, device: Any) -> bool:
        return device is not None and torch.device(device).type == "cuda" and _core.gpu_count() > 0

    def packed_codes(self, elements: Any, packing: str, device: Any) -> torch.Tensor:
        if isinstance(elements, StoredWords):
            data = self._plain_elements(elements, device)
        else:
            data = self.tensor(np.ascontiguousarray(elements).view(np.uint8), device)
        return TORCH.run("pack_codes", [data, packing])[0]

    def _plain_elements(self, stored: StoredWords, device: Any) -> torch.Tensor:
        """As in packing them, the device holds them twice at most."""
        runs = [in_plain_order(stacked_on(device, it), order) for order, it in stored.runs()]
        sizes = [it.numel() for it in runs]
        words = runs[0].new_empty(sum(sizes))
        for part, run in zip(words.split(sizes), runs, strict=True):
            part.view(run.shape).copy_(run)
        return words.view(torch.uint8).view(stored.shape)

    def detached(self, tensor: torch.Tensor) -> torch.Tensor:
        is_plain = not (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))
        return tensor if is_plain else tensor.detach()


def _bits_of(array: Array) -> Array:
    return np.ascontiguousarray(array).view(BITS.get(array.dtype.name, array.dtype.name))


class QuantizedWeight(weights.QuantizedWeight):
    """One matrix (K, N), or a stack of experts (E, K, N), packed in torch tensors."""

    __module__ = "paddle_tune.torch.ops"  # Pickles hold it.
    _storage = _TorchStorage()


def _flattened(w: QuantizedWeight) -> tuple[list[Any], tuple[Any, ...]]:
    return list(w.tensors.values()), (astuple(w.format), *w.tensors)


def _unflattened(tensors: Iterable[Any], context: tuple[Any, ...]) -> QuantizedWeight:
    """Unchecked, since torch also maps the leaves to things that are no tensors."""
    w, (format, *names) = QuantizedWeight.__new__(QuantizedWeight), context
    vars(w).update(dict.fromkeys(PARTS), format=weights.Format(*format))
    vars(w).update(zip(names, tensors, strict=True))
    return w


# So that a weight can be an argument of an exported program.
register_pytree_node(
    QuantizedWeight,
    _flattened,
    _unflattened,
    serialized_type_name="paddle_tune.QuantizedWeight",
    flatten_with_keys_fn=lambda w: (
        [(GetAttrKey(name), it) for name, it in w.tensors.items()],
        _flattened(w)[1],
    ),
)


class _TorchOps(Ops[torch.Tensor]):
    def __init__(self) -> None:
        super().__init__(TORCH, QuantizedWeight)
        self.call = call

    def _as_stored(self, b: torch.Tensor) -> tuple[torch.Tensor, bool]:
        if b.ndim == 2 and b.stride() == (1, b.shape[0]) and b.numel() > 1:
            return b.t(), True
        return b, False


shared = _TorchOps()
