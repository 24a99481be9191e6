"""Times calls that we know nothing about, from a cold cache: as a CUDA graph, or by the clock."""

import ctypes
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache

from paddle_tune import _core
from paddle_tune.sweeping import frameworks

OnStream = Callable[[int], AbstractContextManager[object]]

_EVICTION_FACTOR = 3  # As in csrc/core/measure/workbench.h.


class DeviceLostError(RuntimeError):
    """A kernel has faulted, after which CUDA refuses all work of this process."""


class Stopwatch:
    def __init__(self, device: int) -> None:
        self.on_gpu = device != _core.CPU
        self.cold_bytes = _EVICTION_FACTOR * _core.device_info(device)["l2_bytes"]
        self._bench = bench = _core.Workbench(device)
        self._memory = frameworks.GraphMemory()
        word = bench.allocate(2)
        self._next_to_nothing = bench.record(lambda: bench.poison(word, 1))
        self._device, self._context = device, _current_context() if self.on_gpu else None

    def wait(self) -> None:
        """For every stream, since a callable may launch on any."""
        if self.on_gpu and (status := _driver().cuCtxSynchronize()):
            text = ctypes.c_char_p(b"")
            _driver().cuGetErrorString(status, ctypes.byref(text))
            raise DeviceLostError(f"CUDA error {status}: {(text.value or b'').decode()}")

    def capture(self, calls: Callable[[], object]) -> _core.Recording:
        with self._memory.capturing():
            return self._bench.record(calls)

    def graph_us(self, graph: _core.Recording) -> float:
        self._bench.replay(graph)
        return self._bench.finish()[0]

    def host_us(self, calls: Callable[[], object]) -> float:
        self.graph_us(self._next_to_nothing)  # Empties the cache.
        start = time.perf_counter()
        calls()
        self.wait()
        return (time.perf_counter() - start) * 1e6

    @contextmanager
    def _directing_launches(self, on_stream: OnStream | None) -> Iterator[None]:
        _driver().cuCtxSetCurrent(self._context)
        self.wait()  # For whatever the user has made on other streams.
        with ExitStack() as stack:
            stack.enter_context(frameworks.launching_on(self._bench.stream, self._device))
            if on_stream:
                stack.enter_context(on_stream(self._bench.stream))
            yield
            self.wait()
        self._memory.release()  # Not after a fault, when freeing would abort the process.


@contextmanager
def stopwatch_on(device: int, on_stream: OnStream | None) -> Iterator[Stopwatch]:
    if device == _core.CPU:
        yield Stopwatch(device)
        return
    previous = _current_context()
    try:
        watch = _lasting_stopwatch(device)
        with watch._directing_launches(on_stream):
            yield watch
    finally:
        if previous.value:
            _driver().cuCtxSetCurrent(previous)


@cache
def _lasting_stopwatch(device: int) -> Stopwatch:
    """Frameworks keep memory and handles for each stream they have met, so ours must stay."""
    return Stopwatch(device)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _current_context() -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    _driver().cuCtxGetCurrent(ctypes.byref(context))
    return context
