"""What a sweep takes from the framework that the user has imported: its device, stream and pool."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from paddle_tune import _core
from paddle_tune.errors import InputError, excerpt


def choose_device(choice: str | int) -> int:
    """-1 for the CPU, else a CUDA ordinal."""
    if type(choice) is int and choice >= 0:
        _core.device_info(choice)  # Raises if there is no such GPU.
        return choice
    if choice not in ("auto", "gpu", "cpu"):
        raise InputError(f"the device is {excerpt(choice)}; use auto, gpu, cpu or a GPU's number")
    if choice == "cpu":
        return _core.CPU
    cuda = _torch_cuda()
    if _core.gpu_count():
        return int(cuda.current_device()) if cuda else 0
    if choice == "gpu" or cuda:  # The CPU's clock would time only the launches.
        raise RuntimeError(
            f"paddle_tune cannot use a GPU: {_core.why_no_gpu()}; for a CPU kernel, "
            "pass device='cpu'"
        )
    return _core.CPU


@contextmanager
def launching_on(stream: int, device: int) -> Iterator[None]:
    """torch, and so Triton, launch on the stream."""
    cuda = _torch_cuda()
    with cuda.stream(cuda.ExternalStream(stream, device)) if cuda else nullcontext():
        yield


class GraphMemory:
    """Keeps what a captured call allocates from being handed to tensors outside the graphs."""

    def __init__(self) -> None:
        self._pool: Any = None

    def capturing(self) -> AbstractContextManager[object]:
        if not (cuda := _torch_cuda()):
            return nullcontext()
        if self._pool is None:
            self._pool = cuda.MemPool()
        scope: AbstractContextManager[object] = cuda.use_mem_pool(self._pool)
        return scope

    def release(self) -> None:
        """torch cannot free one pool while another is in use, so this is not left to chance."""
        self._pool = None


def _torch_cuda() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda and cuda.is_available() else None
