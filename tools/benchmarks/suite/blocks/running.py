"""The process that measures: the benchmark's, for calls that are made of many launches."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import torch

import paddle_tune
from paddle_tune import _core

from .. import running
from ..cases import Case
from ..summary import Row
from ..timing import Contender, Settings
from ..trial import BaseTrial, Peers, trial_class


class Runner(running.Runner):
    def _suspect(self, *names: str) -> None:
        """Ours too: a crash in one model should leave the other rows to be measured."""
        self.supervisor.send(("suspects", set(names)))

    def _compile(self) -> None:
        """Triton compiles the glue, in a first call, while Humming's compilers run."""
        cases = [case for case in self.job.cases if case.op == "blocks"]
        with running.step("compiling"), ThreadPoolExecutor(self.job.compile_jobs) as pool:
            if cases and "humming" in self.peers:
                self._suspect("humming")
                with suppress(Exception):  # Here and below, the row meets it again and reports it.
                    from .humming_layers import compile_jobs

                    for job in dict(job for case in cases for job in compile_jobs(case)).values():
                        pool.submit(job)
            for case in cases if "cublas_bf16" in self.peers else []:
                self._suspect(*{"humming", "cublas_bf16"}.intersection(self.peers))
                with suppress(Exception):
                    trial_class(case)(case).peers()["cublas_bf16"]()[""].call(0)
        torch.cuda.synchronize()
        self._suspect()

    def _without_table(self, contender: Contender) -> Settings:
        """A graph keeps the configs that its calls found when it was captured."""

        def call(copy: int) -> None:
            _core.set_table([])
            try:
                contender.call(copy)
            finally:
                if self.job.configs.exists():
                    paddle_tune.load(self.job.configs)

        return {"": replace(contender, call=call)}

    def _entrants(self, case: Case, trial: BaseTrial, row: Row) -> Peers:
        entrants = super()._entrants(case, trial, row)
        if case.op == "mlp":
            return {"paddle_tune": entrants["paddle_tune"]} | trial.peers()
        if "paddle_tune_untuned" in self.peers:
            entrants["paddle_tune_untuned"] = lambda: self._without_table(trial.ours(None))
        return entrants
