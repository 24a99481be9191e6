"""Measures how each job's CPU time and peak memory grow with its size.

Size 1 is a model's tune: 148 cells, or as many shapes of a sweep. The later jobs work on the file
and the log of `tune`, whose worker answers at once, so that only the tuner's own cost is seen.
growth_of_models.py has the jobs on checkpoints, weights and MoE layers, with their sizes.
Those that load a whole model run only where transformers is installed.
Each job runs in a process of its own. Exits with 1 if a cost grows much faster than its job.
"""

import argparse
import math
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

os.environ["OMP_NUM_THREADS"] = "1"  # Threads that spin would count as CPU time.
sys.path.append(str(Path(__file__).resolve().parents[2]))  # For a build in place.

import growth_of_models

import paddle_tune
from paddle_tune import _core, cli, tuning
from paddle_tune._core import LADDER
from paddle_tune.cli.arguments import positive_int
from paddle_tune.printing import print_table
from paddle_tune.store import log
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning.job import Job, Machine, Outcome
from paddle_tune.tuning.search import Findings
from paddle_tune.tuning.session import Session

OP, SHAPES, FILE = "scaled_gemm_f8_i4_f16", 4, "configs.json"
CELLS = SHAPES * len(LADDER)
SLACK = 2  # A busy machine alone can nearly double a job's CPU time.


class Cost(NamedTuple):
    seconds: float
    mebibytes: float  # Above the process's peak before the job.


NOISE = Cost(0.05, 2)


class InstantWorker:
    """Gives the cost model's times as if it had measured them."""

    def __init__(self) -> None:
        self.machine = Machine.here(_core.CPU)

    def run(self, job: Job) -> Outcome:
        predictions = dict(_core.candidates(*job.key, _core.CPU))
        screen = {config: [us] for config, us in predictions.items()}
        winner = min(predictions, key=predictions.__getitem__)
        found = Findings(winner, predictions, screen, winner=winner)
        return Outcome(job.key, self.machine, found, flops=2 * math.prod(job.key[1:]))

    def close(self) -> None:
        pass


def tune(size: int) -> None:
    cells = [TuningKey(OP, m, 64 * (n + 1), 256) for n in range(SHAPES * size) for m in LADDER]
    Session([InstantWorker()]).tune(cells, FILE)


def tune_kernels(size: int) -> None:
    """Real CPU kernels. Several variants and rungs keep the shapes small."""
    ops = [OP, f"{OP}.fast", f"{OP}.g32", f"{OP}.g32.zeros"]
    side = range(1, math.isqrt(CELLS * size // (4 * len(ops))) + 2)
    cells = [
        TuningKey(op, m, 16 * n, 32 * k)
        for n in side
        for k in side
        for op in ops
        for m in LADDER[:4]
    ]
    tuning.tune(cells[: CELLS * size], "kernels.json", devices=[_core.CPU])


def tune_experts(size: int) -> None:
    """Real CPU kernels again, on ever more experts."""
    variants = "fp8int4_grouped.g32", "fp8int4_grouped_masked", "fp8fp4_grouped"
    ops = [f"{variant}.e{32 * size}" for variant in (*variants, "fp8_grouped_offsets")]
    cells = [TuningKey(op, m, 32, 64) for op in ops for m in LADDER[:8]]
    if failed := tuning.tune(cells, "experts.json", devices=[_core.CPU]).failed:
        raise RuntimeError(f"{failed[0][0].text}: {failed[0][1].message}")


def sweep(size: int) -> None:
    paddle_tune.sweep(
        "nothing",
        {"n": range(CELLS * size)},
        lambda shape: {"block": [shape["n"], shape["n"] + 1]},
        lambda config, shape: int,
        output="sweep.json",
        device="cpu",
    )


def command(*words: str) -> None:
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as errors:
        status = cli.main(list(words))
    if status:
        raise RuntimeError(f"{words[0]} exited with {status}: {errors.getvalue()[-500:]}")


def tune_model(folder: str) -> None:
    command("tune", folder, "--device", "cpu", "--m", "1", "16", "--output", f"{folder}.json")


JOBS: dict[str, Callable[[int], object]] = {
    "tune": tune,
    "resume": tune,
    "load": lambda _: paddle_tune.load(FILE),
    "verify": lambda _: command("verify", FILE, "--device", "cpu", "--no-run"),
    "merge": lambda _: command("merge", FILE, "copy.json", "--output", "merged.json"),
    "diff": lambda _: command("diff", FILE, "copy.json"),
    "report": lambda _: command("report", FILE, "--output", "page.html", "--csv", "table.csv"),
    "fit": lambda _: command("heuristic", "fit", log.path_for(FILE)),
    "sweep": sweep,
    "resume-sweep": sweep,
    "tune-kernels": tune_kernels,
    "tune-experts": tune_experts,
    "plan-model": lambda _: command(
        "fp8int4", "--model", growth_of_models.DEEP, "--device", "cpu", "--dry-run"
    ),
    "tune-model-layers": lambda _: tune_model(growth_of_models.DEEP),
    "tune-model-experts": lambda _: tune_model(growth_of_models.WIDE),
    **growth_of_models.JOBS,
    **growth_of_models.LOADS,
}


def usage() -> Cost:
    ours, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    seconds = ours.ru_utime + ours.ru_stime + workers.ru_utime + workers.ru_stime
    return Cost(seconds, ours.ru_maxrss / 1024)


def cost_of(name: str, size: int, folder: str) -> Cost:
    os.chdir(folder)
    if name in growth_of_models.LOADS:
        growth_of_models.import_transformers()
    before = usage()
    JOBS[name](size)
    return Cost(*(end - start for start, end in zip(before, usage(), strict=True)))


def measure(names: list[str], size: int) -> dict[str, Cost]:
    costs, context = {}, multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1, context) as pool:  # This process's peak must stay low.
            pool.submit(growth_of_models.write_checkpoints, Path(folder), size).result()
        for name in names:
            with ProcessPoolExecutor(1, context) as pool:
                costs[name] = pool.submit(cost_of, name, size, folder).result()
            if name == "tune":
                for path_of in os.fspath, log.path_for:
                    shutil.copy(Path(folder, path_of(FILE)), Path(folder, path_of("copy.json")))
        with open(log.path_for(Path(folder, FILE))) as lines:
            print(f"size {size}: {CELLS * size} entries, {sum(1 for _ in lines)} log lines")
    return costs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=positive_int, nargs="+", default=[1, 10])
    parser.add_argument("--skip", nargs="+", default=[], choices=list(JOBS)[1:], metavar="JOB")
    args = parser.parse_args()
    sizes, names = sorted(set(args.sizes)), [name for name in JOBS if name not in args.skip]
    costs = {size: measure(names, size) for size in sizes}
    print_table(
        ["job", *(f"{unit} at {size}" for unit in ("s", "MiB") for size in sizes)],
        [
            [
                name,
                *(f"{costs[size][name].seconds:.2f}" for size in sizes),
                *(f"{costs[size][name].mebibytes:.0f}" for size in sizes),
            ]
            for name in names
        ],
    )
    faults = [
        f"{name}: {kind} grow faster than the job from size {small} to {large}"
        for small, large in pairwise(sizes)
        for name in names
        for kind, noise, old, new in zip(
            Cost._fields, NOISE, costs[small][name], costs[large][name], strict=True
        )
        if new > SLACK * large / small * max(old, noise)
    ]
    print("\n".join(faults) or "no cost grows much faster than its job")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(cli.guarded(main))
