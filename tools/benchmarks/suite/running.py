"""The process that tunes the cases' keys, then checks and times each case."""

import math
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy as shallow_copy
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain, zip_longest
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import paddle_tune
from paddle_tune import _core
from paddle_tune.store.tuning_key import TuningKey, parse_key
from paddle_tune.tuning import tune

from . import compiling, timing
from .cases import MOE_OPS, PEERS, Case
from .layer_tuning import tune_layers
from .summary import Row, notify
from .supervisor import Job, is_ours
from .timing import Contender, Settings
from .trial import BaseTrial, Peers, trial_of

SCREENED, FINALISTS = 32, 3  # Configs, in the search for the best at one M.


@contextmanager
def step(name: str) -> Iterator[None]:
    start = time.monotonic()
    yield
    notify(f"{name} took {time.monotonic() - start:.1f} s")


def _is_installed(peer: str) -> bool:
    package = PEERS[peer]
    return package is None or find_spec(package) is not None


def _missed_keys(settings: Settings) -> list[TuningKey]:
    """While the table is empty, these are all the keys that the calls look up."""
    _core.reset_counters()
    for contender in settings.values():
        for copy in range(min(contender.copies, 3)):  # A routing's padding can change its key.
            contender.call(copy)
    torch.cuda.synchronize()
    return [key for text, _ in _core.missed_keys() if (key := parse_key(text))]


def _finalists(trial: BaseTrial, configs: Sequence[str | None]) -> Settings:
    screened = {config or "tuned": trial.ours(config) for config in configs}
    us = timing.microseconds(screened, rounds=3, graph_us=0)
    return {config: screened[config] for config in sorted(us, key=us.__getitem__)[:FINALISTS]}


def _best(trial: BaseTrial, key: TuningKey) -> Settings:
    """Of the tuned config, and the leaders at this very M and at the bucket limits around it."""
    (op, m, n, k), device = key, timing.DEVICE
    below = max(limit for limit in _core.LADDER if limit < m)
    rankings = [_core.ranking(op, size, n, k, device) for size in (m, _core.bucket(m), below)]
    ranked = dict.fromkeys(each[0] for each in chain(*zip_longest(*rankings)) if each)
    usable = [config for config in ranked if not _core.why_unusable(*key, device, config)]
    return _finalists(trial, [None, *usable[:SCREENED]])


def _portable(trial: BaseTrial, key: TuningKey) -> Settings:
    """Of the configs that this card would be offered, were it an Ampere."""
    ampere = _core.device_info(timing.DEVICE) | {"compute_capability": 80}
    ranked = [config for config, _ in _core.ranking(*key, ampere)]
    usable = [config for config in ranked if not _core.why_unusable(*key, timing.DEVICE, config)]
    return _finalists(trial, usable[:SCREENED])


def _in_float16(trial: Any) -> Settings:
    twin = shallow_copy(trial)
    twin.x = trial.x.half()
    return {"": twin.ours(None)}


class Runner:
    def __init__(self, job: Job, supervisor: Connection) -> None:
        self.job = replace(job, peers=list(filter(_is_installed, job.peers)))
        self.missing = [peer for peer in job.peers if peer not in self.job.peers]
        self.supervisor = supervisor
        self.keys: dict[Case, list[TuningKey]] = {}
        self.last_m = math.inf
        self.scratch = tempfile.TemporaryDirectory()
        self.layer_configs = Path(self.scratch.name, "layers.json")

    def _suspect(self, *names: str) -> None:
        """Names the peers to blame, should this process die or hang from here on."""
        self.supervisor.send(("suspects", {name for name in names if not is_ours(name)}))

    def _find_keys(self) -> list[TuningKey]:
        of_peers: list[TuningKey] = []
        for case in self.job.cases:
            self.keys[case] = []
            with suppress(Exception):  # The row will meet it again, and report it.
                trial = trial_of(case)
                self.keys[case] = _missed_keys({"": trial.ours(None)})
                for name, prepare in trial.peers().items():
                    if is_ours(name) and name in self.job.peers:
                        of_peers += _missed_keys(prepare())
            torch.cuda.synchronize()  # It raises if a fault has spoilt the CUDA context.
        torch.cuda.empty_cache()
        return list(dict.fromkeys(chain(*self.keys.values(), of_peers)))

    @contextmanager
    def _table_of(self, configs: Path | None) -> Iterator[None]:
        """For a while, calls find this file's configs in place of the job's, or none."""
        if configs:
            paddle_tune.load(configs)
        else:
            _core.set_table([])
        try:
            yield
        finally:
            paddle_tune.load(self.job.configs)

    def _with_table(self, configs: Path | None, contender: Contender) -> Contender:
        """A graph keeps the configs that its calls found when it was captured."""

        def call(copy: int) -> None:
            with self._table_of(configs):
                contender.call(copy)

        return replace(contender, call=call)

    def _entrants(self, case: Case, trial: BaseTrial, row: Row) -> Peers:
        # Where a case's M is not its key's, as with experts, the bucket limit stands for it.
        keys = [
            it._replace(m=case.m) if _core.bucket(case.m) == it.m else it for it in self.keys[case]
        ]

        has_layers = case.is_layer or case.op == "blocks"

        def tuned() -> Settings:
            configs = [_core.table_config(*key, timing.DEVICE) for key in keys]
            if None in configs:
                text = self.keys[case][configs.index(None)].text
                raise RuntimeError(f"{text} could not be tuned; its measurement log says why")
            row["config"] = "; ".join(filter(None, configs))
            return {"": trial.ours(None)}

        def tuned_layer() -> Settings:
            with self._table_of(self.layer_configs):
                return {"": self._with_table(self.layer_configs, tuned()[""])}

        def untuned() -> Settings:
            if has_layers:
                return {"": self._with_table(None, trial.ours(None))}
            return {"": trial.ours(_core.untuned_config(*keys[0], timing.DEVICE))}

        peers = trial.peers()
        if len(keys) == 1 or has_layers:
            peers["paddle_tune_untuned"] = untuned
        if case.op in ("gemm_16bit", "grouped_16bit"):
            peers["paddle_tune_portable"] = lambda: _portable(trial, keys[0])
        if case.has("16bit") and case.op != "blocks":
            peers["paddle_tune_float16"] = lambda: _in_float16(trial)
        if case.has("between"):
            peers["paddle_tune_best"] = lambda: _best(trial, keys[0])
        ours = tuned_layer if case.op in MOE_OPS and keys else tuned
        return {"paddle_tune": ours} | {it: peers[it] for it in peers if it in self.job.peers}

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
        trial = trial_of(case)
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
        if self.missing:
            notify(f"not installed: {', '.join(self.missing)}")
        if self.job.dependent_only:
            del timing.LAUNCHES["plain"]
        torch.manual_seed(0)
        with step("all before the timing"), compiling.in_background(self.job) as wait_for_the_gpu:
            with step("packing"):
                keys = self._find_keys()
            wait_for_the_gpu()
            if keys:
                with step(f"tuning {len(keys)} keys"):
                    tune(keys, self.job.configs, devices=[timing.DEVICE])
                    tune_layers(self.keys, self.job.configs, self.layer_configs, timing.DEVICE)
                paddle_tune.load(self.job.configs)
        self.supervisor.send(("ready", None))
        with step("timing"), torch.cuda.stream(torch.cuda.Stream()):
            for case in self.job.cases:
                self.supervisor.send(("row", self._row(case)))
                timing.release_memory()
