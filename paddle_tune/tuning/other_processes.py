"""Notices another process on the GPU, which would spoil the timings."""

import subprocess
from collections.abc import Collection
from contextlib import suppress

_PATIENCE_SECONDS = 2


class OtherProcesses:
    """Asks the driver's nvidia-smi in the background. Without it, nothing is noticed."""

    def __init__(self, bus_id: str) -> None:
        self._bus_id = bus_id
        self._query: subprocess.Popen[str] | None = None
        with suppress(OSError):
            self._query = subprocess.Popen(
                ["nvidia-smi", f"--id={bus_id}", "--query-compute-apps=pid", "--format=csv"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )

    def notice(self, our_pids: Collection[int]) -> str | None:
        if self._query is None:
            return None
        with self._query as query:
            try:
                words = query.communicate(timeout=_PATIENCE_SECONDS)[0].split()
            except subprocess.TimeoutExpired:
                query.kill()
                return None
        pids = [int(word) for word in words if word.isdecimal()]
        # In a container the driver's ids are not ours, but one of them is still the worker.
        others = min(sum(pid not in our_pids for pid in pids), len(pids) - 1)
        if others <= 0:
            return None
        return (
            f"another process is using the GPU at {self._bus_id}, so timings may be wrong; "
            "stop it and tune again with --force"
        )
