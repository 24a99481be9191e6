"""The process that tunes the cases' cells, then checks and times each case."""

import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection

import torch

import paddle_tune
from paddle_tune import _core
from paddle_tune.store.cell import Cell
from paddle_tune.tuning import tune

from . import compiling, timing
from .cases import PEERS, Case
from .summary import Row, notify
from .supervisor import Job, is_ours
from .timing import Contender, Settings
from .trial import BaseTrial, Peers, trial_class


@contextmanager
def step(name: str) -> Iterator[None]:
    start = time.monotonic()
    yield
    notify(f"{name} took {time.monotonic() - start:.1f} s")


def _is_installed(peer: str) -> bool:
    package = PEERS[peer]
    return package is None or find_spec(package) is not None


class Runner:
    def __init__(self, job: Job, supervisor: Connection) -> None:
        self.job, self.supervisor = job, supervisor
        self.peers = list(filter(_is_installed, job.peers))
        self.cells: dict[Case, list[Cell]] = {}
        self.last_m = math.inf

    def _suspect(self, *names: str) -> None:
        """Names the peers to blame, should this process die or hang from here on."""
        self.supervisor.send(("suspects", {name for name in names if not is_ours(name)}))

    def _compile(self) -> None:
        for name, compile_kernels in compiling.COMPILERS.items():
            if name in self.peers:
                self._suspect(name)
                with step(f"compiling {name}"), suppress(Exception):
                    compile_kernels(self.job.cases, self.job.compile_jobs)
                torch.cuda.synchronize()
        self._suspect()

    def _tune(self) -> None:
        cells: list[Cell] = []
        for case in self.job.cases:
            trial, self.cells[case] = trial_class(case), []
            with suppress(Exception):  # The row will meet it again, and report it.
                self.cells[case] = trial.cells(case)
            cells += self.cells[case]
            for name, more in trial.cells_of_peers(case).items():
                cells += more if name in self.peers else []
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        if cells:
            tune(list(dict.fromkeys(cells)), self.job.configs, devices=[timing.DEVICE])
            paddle_tune.load(self.job.configs)

    def _entrants(self, case: Case, trial: BaseTrial, row: Row) -> Peers:
        cells = self.cells[case]
        # Where a case's M is not its key's, as with experts, the rung stands for it.
        as_called = [it._replace(m=case.m) if _core.bucket(case.m) == it.m else it for it in cells]

        def tuned() -> Settings:
            configs = [_core.table_config(*cell, timing.DEVICE) for cell in as_called]
            if None in configs:
                key = cells[configs.index(None)].key
                raise RuntimeError(f"{key} could not be tuned; its measurement log says why")
            row["config"] = "; ".join(filter(None, configs))
            return {"": trial.ours(None)}

        def untuned() -> Settings:
            return {"": trial.ours(_core.untuned_config(*as_called[0], timing.DEVICE))}

        peers = ({"paddle_tune_untuned": untuned} if len(cells) == 1 else {}) | trial.peers()
        return {"paddle_tune": tuned} | {name: peers[name] for name in peers if name in self.peers}

    def _right_settings(
        self, name: str, prepare: Callable[[], Settings], case: Case, row: Row
    ) -> Settings:
        def report(setting: str, error: Exception) -> None:
            torch.cuda.synchronize()  # It raises if the fault has spoilt the CUDA context.
            place = traceback.extract_tb(error.__traceback__)[-1]
            reason = f"{error!r:.400} ({place.filename.rpartition('/')[2]}:{place.lineno})"
            row["left_out"][f"{name} {setting}".strip()] = reason

        right: Settings = {}
        if reason := self.job.ban_on(name, case):
            row["left_out"][name] = reason
            return right
        self._suspect(name)
        try:
            settings = prepare()
        except Exception as error:
            report("", error)
            return right
        for setting, contender in settings.items():
            try:
                found = timing.checked_error(contender)
            except Exception as error:
                report(setting, error)
            else:
                right[setting] = contender
                row["error"][name] = max(float(f"{found:.2g}"), row["error"].get(name, 0.0))
        return right

    def _row(self, case: Case) -> Row:
        trial = trial_class(case)(case)
        row = Row(**case._asdict(), us={}, config="", fastest={}, error={}, left_out={})
        contenders: dict[tuple[str, str], Contender] = {
            (name, setting): contender
            for name, prepare in self._entrants(case, trial, row).items()
            for setting, contender in self._right_settings(name, prepare, case, row).items()
        }
        graphs, calls = {}, 0
        for (name, setting), contender in contenders.items():
            self._suspect(name)
            calls = calls or timing.calls_per_graph(contender, trial.between)
            graphs[name, setting] = timing.capture(contender, calls, trial.between)
        self._suspect(*(name for name, _ in graphs))
        if case.m <= self.last_m:  # A new series, after the last one's longest calls.
            timing.rest()
        self.last_m = case.m
        for (name, setting), us in (timing.interleaved(graphs, calls) if graphs else {}).items():
            if us <= row["us"].get(name, us):
                row["us"][name] = us
                if setting:
                    row["fastest"][name] = setting
        self._suspect()
        row["us"] |= trial.computed_us()
        return row

    def run(self) -> None:
        if _core.gpu_count() <= timing.DEVICE:
            self.supervisor.send(("failed", f"it needs a GPU, and {_core.why_no_gpu()}"))
            return
        self.supervisor.send(("device", _core.device_info(timing.DEVICE)["name"]))
        if missing := [name for name in self.job.peers if name not in self.peers]:
            notify(f"not installed: {', '.join(missing)}")
        if self.job.dependent_only:
            del timing.LAUNCHES["plain"]
        self._compile()
        with step("tuning"):
            self._tune()
        self.supervisor.send(("ready", None))
        torch.manual_seed(0)
        with step("timing"), torch.cuda.stream(torch.cuda.Stream()):
            for case in self.job.cases:
                self.supervisor.send(("row", self._row(case)))
                # The memory of a graph that is gone stays reserved until this is called.
                if torch.cuda.memory_reserved() > 24 << 30:
                    torch.cuda.empty_cache()
