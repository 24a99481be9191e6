"""Lays a workload's operands out in one block of device memory, and fills them."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_tune import _core
from paddle_tune.tuning.search import MOST_CALLS
from paddle_tune.tuning.workloads.numbers import STORAGE, decode
from paddle_tune.tuning.workloads.protocol import Indices, Operand

GUARD_BYTES = 2**16  # After each output, to catch a kernel that writes past its last row.

_ALIGNMENT = 1024
_L2_PASSES = 3  # The copies of the weights total this many times the L2 cache.
_FIRST_SIZE = 2**30
_SHARE_OF_FREE_MEMORY = 0.9  # Graphs and kernel code need some too.
_READ_BYTES = 2**24  # At a time, of a matrix that is read whole.
_MOST_KEPT_SAMPLES = 64  # Of columns.


class Arena:
    """It grows in a few large steps, so that no key waits for an allocation."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.bench = _core.Workbench(device)
        self.copies = 1
        self._l2_bytes = _core.device_info(device)["l2_bytes"]
        self._base = self._size = 0
        self._operands: dict[str, Operand] = {}
        self._offsets: dict[str, int] = {}
        self._filled: set[tuple[str, int, int, Operand]] = set()
        self._columns: dict[tuple[object, ...], NDArray[Any]] = {}

    def lay_out(self, operands: dict[str, Operand], most_copies: int = MOST_CALLS) -> None:
        """Replaces the last layout. Raises MemoryError if this one does not fit."""
        weight_bytes = sum(_stride(it) * it.read_share for it in operands.values() if it.is_weight)
        wanted = math.ceil(_L2_PASSES * self._l2_bytes / weight_bytes) if weight_bytes else 1
        self.copies = min(max(wanted, 1), most_copies)
        self._operands, self._offsets, end = operands, {}, 0
        # Weights come first, where they stay valid when only M changes.
        for name in sorted(operands, key=lambda name: not operands[name].is_weight):
            self._offsets[name] = end
            end += self._extent(name) + (GUARD_BYTES if operands[name].contents is None else 0)
        if end > self._size:
            self._grow(end)
        placed = {
            (name, self._offsets[name], self._extent(name), operands[name]) for name in operands
        }
        for name, *_ in placed - self._filled:
            self._fill(name)
        self._filled = placed

    @property
    def period(self) -> int:
        """After this many calls, the operands repeat."""
        passes = (self.copies * each.passes for each in self._operands.values())
        return math.lcm(*map(self._copies_of, self._operands), *passes)

    def release(self) -> None:
        self._base = self._size = 0
        self._filled = set()
        self.bench.allocate(0)

    def forget_contents(self) -> None:
        self._filled, self._columns = set(), {}

    def address(self, name: str, call: int = 0) -> int:
        operand = self._operands[name]
        in_a_pass = self._copies_of(name) // operand.passes
        copy = call // self.copies % operand.passes * in_a_pass + call % in_a_pass
        return self._base + self._offsets[name] + copy * _stride(operand)

    def tensors(self, call: int) -> dict[str, _core.Tensor]:
        return {
            name: _core.Tensor(self.address(name, call), each.dtype, each.shape, None, self.device)
            for name, each in self._operands.items()
        }

    def read_rows(
        self, name: str, rows: Sequence[int] | Indices, width: int = 0, transposed: bool = False
    ) -> NDArray[Any]:
        operand, start = self._operands[name], self.address(name)
        width = width or operand.shape[-1]
        if transposed:
            return self._read_columns(name, list(rows), width)
        row_bytes = width * STORAGE[operand.dtype].itemsize
        data = self.bench.read([start + int(row) * row_bytes for row in rows], row_bytes)
        return decode(data, operand.dtype).reshape(len(rows), -1)

    def _read_columns(self, name: str, columns: list[int], width: int) -> NDArray[Any]:
        """Reads the whole matrix, but only once: an operand is always filled the same way."""
        operand = self._operands[name]
        key = name, operand, width, *columns
        if key not in self._columns:
            if len(self._columns) == _MOST_KEPT_SAMPLES:
                del self._columns[next(iter(self._columns))]
            stored, parts = STORAGE[operand.dtype], []
            step = max(_READ_BYTES // (width * stored.itemsize), 1) * width * stored.itemsize
            for offset in range(0, operand.size, step):
                size = min(step, operand.size - offset)
                data = self.bench.read([self.address(name) + offset], size)
                parts.append(np.frombuffer(data, stored).reshape(-1, width)[:, columns])
            values = decode(np.concatenate(parts).T.tobytes(), operand.dtype)
            self._columns[key] = values.reshape(len(columns), -1)
        return self._columns[key]

    def _extent(self, name: str) -> int:
        return _stride(self._operands[name]) * self._copies_of(name)

    def _copies_of(self, name: str) -> int:
        operand = self._operands[name]
        return self.copies if operand.is_weight else 1 + len(operand.alternatives)

    def _grow(self, needed: int) -> None:
        self.release()
        free = int(self.bench.free_bytes() * _SHARE_OF_FREE_MEMORY)
        try:
            if needed > free:
                raise MemoryError
            # Room to grow, but not at the expense of a server that shares the device.
            size = max(needed, min(max(2 * needed, _FIRST_SIZE), free // 4))
            self._base, self._size = self.bench.allocate(size), size
        except MemoryError:
            raise MemoryError(
                f"needs {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} GiB is free"
            ) from None

    def _fill(self, name: str) -> None:
        operand, address = self._operands[name], self.address(name)
        if callable(operand.contents):
            pattern = operand.contents()[: self._extent(name)]
            self.bench.write(address, pattern)
            done = len(pattern)
            while (size := min(done, self._extent(name) - done)) > 0:
                self.bench.copy(address + done, address, size)
                done += size
        elif isinstance(operand.contents, bytes):
            copies = operand.contents, *operand.alternatives
            self.bench.write(address, b"".join(it.ljust(_stride(operand), b"\0") for it in copies))
        elif operand.contents is not None:
            count = self._extent(name) // STORAGE[operand.dtype].itemsize
            seed = zlib.crc32(name.encode())
            self.bench.fill(address, count, operand.dtype, seed, *operand.contents)


def _stride(operand: Operand) -> int:
    return -(-operand.size // _ALIGNMENT) * _ALIGNMENT
