"""Runs jobs in a worker process on this machine, and outlives its crashes."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe

from paddle_tune.tuning.job import Heartbeat, Job, Machine, Outcome, WorkerLostError
from paddle_tune.tuning.other_processes import OtherProcesses
from paddle_tune.tuning.search import Fault, Findings

_START_SECONDS = 120
_LONGEST_POLL_SECONDS = 2e6  # poll() counts milliseconds in 31 bits.
_MOST_CRASHES = 12  # In one key.
# Not multiprocessing's spawn, which would run the caller's script again.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:];"
    "from paddle_tune.tuning.worker_main import main; main(*map(int, sys.argv[1:4]))"
)
_ENVIRONMENT = {
    # The reference is small, and idle BLAS threads would disturb the CPU's timings.
    "OPENBLAS_NUM_THREADS": "1",
    # Reuse freed arrays: fresh pages would be more than half of an output check's time.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    # Blocks put the configs that they try in the worker's table, so a server's settings stay out.
    **dict.fromkeys(
        ("FLAGS_fastdeploy_op_configs", "PADDLE_TUNE_STRICT", "PADDLE_TUNE_MISSES"), ""
    ),
}


class LocalWorker:
    """Its process starts with the first job."""

    def __init__(self, device: int) -> None:
        self.machine = Machine.here(device)
        self._device = device
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None
        self._lock = threading.Lock()
        self.closed = self._has_started = False

    def run(self, job: Job) -> Outcome:
        """After a crash, repeats the job one config at a time to find the one to leave out."""
        for _ in range(_MOST_CRASHES):
            result, suspect = self._attempt(job)
            if isinstance(result, Outcome):
                return result
            self._stop()
            if not job.one_at_a_time:
                job = replace(job, one_at_a_time=True)
            elif suspect is not None:
                job = replace(job, faults={**job.faults, suspect: result})
            else:
                break
        assert isinstance(result, Fault)
        return Outcome(job.key, self.machine, Findings(faults=dict(job.faults)), failure=result)

    def release_memory(self) -> None:
        if self._connection is not None:
            with suppress(OSError):
                self._connection.send(None)

    def close(self) -> None:
        self.closed = True
        self._stop()

    def _attempt(self, job: Job) -> tuple[Outcome | Fault, str | None]:
        connection, others = self._connection, None
        if connection is None:
            connection, bus_id = self._start()
            others = OtherProcesses(bus_id) if bus_id and not self._has_started else None
            self._has_started = True
        with suppress(OSError):  # A dead worker shows when we listen.
            connection.send(job)
        message: object = Heartbeat(_START_SECONDS, None)
        while isinstance(message, Heartbeat):
            suspect = message.suspect
            message = self._listen(connection, message.seconds)
        assert isinstance(message, Outcome | Fault)
        process = self._process
        notice = others.notice({os.getpid(), process.pid}) if others and process else None
        if isinstance(message, Outcome):
            message.notice = notice
        return message, suspect

    def _listen(self, connection: Connection, seconds: float) -> object:
        try:
            if connection.poll(min(seconds, _LONGEST_POLL_SECONDS)):
                return connection.recv()
        except (EOFError, OSError):
            return Fault("fault", f"the worker {_how_it_ended(self._stop())}")
        return Fault("hang", f"no answer in {seconds:.0f} s")

    def _start(self) -> tuple[Connection, str]:
        ours, theirs = Pipe()
        with self._lock, theirs:
            if self.closed:
                raise WorkerLostError("the worker was closed")
            numbers = theirs.fileno(), self._device, os.getpid()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, numbers), *map(str, sys.path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is the tuner's to handle.
                env=os.environ | _ENVIRONMENT,
            )
            self._connection = ours
        greeting = self._listen(ours, _START_SECONDS)
        if isinstance(greeting, Fault):
            self._stop()
            raise WorkerLostError(f"cannot measure on {self.machine.name}: {greeting.message}")
        return ours, str(greeting)

    def _stop(self) -> int | None:
        with self._lock:
            process, self._process, self._connection = self._process, None, None
        if process is None:
            return None
        process.kill()
        return process.wait()


def _how_it_ended(status: int | None) -> str:
    if status is not None and status < 0:
        return f"died: {signal.strsignal(-status)}"
    return f"exited with status {status}"
