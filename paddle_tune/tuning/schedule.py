"""Hands keys or blocks to workers, and hands their outcomes to the one thread that saves them."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning.job import Job, Outcome, Settings, Worker, WorkerLostError
from paddle_tune.tuning.search import CRASHES, Fault, Hints

_Shape = tuple[str, str, int, int]  # With the device's name.
_Task = TypeVar("_Task")


class Schedule(Generic[_Task]):
    """Each device model has a queue of its own. What is left stays in `queues`."""

    def __init__(self, tasks: Mapping[str, Sequence[_Task]]) -> None:
        self.queues = {name: deque(each) for name, each in tasks.items()}

    @property
    def left(self) -> int:
        return sum(map(len, self.queues.values()))

    def run(
        self, workers: Sequence[Worker], deadline: float, notify: Callable[[str], None]
    ) -> Generator[tuple[_Task, Outcome], None, None]:
        """Starts no task after the deadline. If the caller stops early, it closes the workers."""
        idle, lost = list(workers), None
        running: dict[Future[Outcome], tuple[Worker, _Task]] = {}
        threads = ThreadPoolExecutor(len(workers))
        outcomes: list[tuple[_Task, Outcome]] = []
        try:
            while True:
                for worker in list(idle):
                    queue = self.queues[worker.machine.name]
                    if queue and time.monotonic() < deadline:
                        task = queue.popleft()
                        job = self._job(worker.machine.name, task)
                        running[threads.submit(worker.run, job)] = worker, task
                        idle.remove(worker)
                time.sleep(0.001)  # Lets the threads send those jobs before saving holds the GIL.
                yield from outcomes  # Saved while the workers go on.
                if not running:
                    break
                outcomes = []
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    worker, task = running.pop(future)
                    try:
                        outcomes.append((task, future.result()))
                    except WorkerLostError as error:
                        self.queues[worker.machine.name].appendleft(task)
                        if lost:
                            notify(str(lost))
                        lost = error
                    else:
                        self._learn(future.result())
                        idle.append(worker)
        finally:
            for worker, _ in running.values():
                worker.close()
            threads.shutdown(wait=False)
        if lost and any(self.queues.values()) and time.monotonic() < deadline:
            raise lost
        if lost:
            notify(f"{lost}; the other workers took its keys")

    def _job(self, device: str, task: _Task) -> Job:
        raise NotImplementedError

    def _learn(self, outcome: Outcome) -> None:
        """Before the worker gets its next job."""
        raise NotImplementedError


class KeySchedule(Schedule[TuningKey]):
    def __init__(
        self,
        keys: Mapping[str, Sequence[TuningKey]],
        settings: Settings,
        left_out: Mapping[_Shape, Mapping[str, Fault]],
    ) -> None:
        super().__init__(keys)
        self._settings = settings
        self._hints: dict[_Shape, Hints] = defaultdict(Hints)
        self._crashes: dict[_Shape, dict[str, Fault]] = defaultdict(dict)
        self._crashes |= {shape: dict(faults) for shape, faults in left_out.items()}

    def _job(self, device: str, task: TuningKey) -> Job:
        shape = device, task.op, task.n, task.k
        return Job(task, self._settings, self._hints[shape], dict(self._crashes[shape]))

    def _learn(self, outcome: Outcome) -> None:
        op, m, n, k = outcome.key
        shape = outcome.machine.name, op, n, k
        self._hints[shape] = outcome.findings.hints(self._hints[shape])
        # Each crash costs new processes, and each hang the timeout: pay once a shape.
        for config, (kind, message) in outcome.findings.faults.items():
            if kind in CRASHES:
                self._crashes[shape].setdefault(config, Fault(kind, f"at M={m}, {message}"))
