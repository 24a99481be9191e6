"""Reads and packs the next layers on other threads, while vLLM asks for them one at a time."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

_DEPTH = 12  # Three or four of a model's blocks wait in host memory.

Read = Callable[[], Callable[[], Any]]  # Does the host's part, and returns the device's.


class ReadAhead:
    def __init__(self) -> None:
        self._reads: list[Read] = []
        self._waiting: dict[int, Future[Callable[[], Any]]] = {}
        self._started = 0
        self._threads = ThreadPoolExecutor(_DEPTH)

    def add(self, read: Read) -> Callable[[], Any]:
        """Returns a function to call once for the layer. The first few reads start at once."""
        self._reads.append(read)
        self._start_up_to(_DEPTH)
        return partial(self._layer, len(self._reads) - 1)

    def _start_up_to(self, count: int) -> None:
        while self._started < min(count, len(self._reads)):
            self._waiting[self._started] = self._threads.submit(self._reads[self._started])
            self._started += 1

    def _layer(self, index: int) -> Any:
        self._start_up_to(index + _DEPTH)
        held = [self._waiting.pop(index).result()]
        layer = held[0]()
        self._threads.submit(held.clear)  # Unmapping a file's pages takes milliseconds.
        if index == len(self._reads) - 1:  # A new pool has no thread until it is given work.
            self._threads.shutdown(wait=False)
            self._threads = ThreadPoolExecutor(_DEPTH)
        return layer
