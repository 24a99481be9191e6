"""Times two builds of our ops against each other on one GPU, on the benchmark's cells.

Each checkout holds its own built paddle_tune package, and gets its own process. Both run the config
that the baseline chooses, on the same data, and their replays alternate. It needs torch, and fails
if a regime is over 1% slower than in the baseline, a cell over 4%, or an output wrong.

A cell that differs by over 2% gets the median of three trials, each in new processes. A build
compared with itself differs by under 0.3% in a regime, and by 1.4% in its slowest cell. The matmul
rows are cuBLASLt in both builds, and so show a run's noise.
"""

import argparse
import json
import math
import multiprocessing
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from suite import cases, selection
from suite.cases import Case
from suite.summary import markdown, notify

REGIME_LIMIT, CELL_LIMIT = 1.01, 1.04
ROUNDS, GRAPH_US = 12, 400
# A short call can differ by several percent once, even with the same kernel. So a cell that differs
# by more than this, either way, is tried again in new processes, and gets the median.
DOUBTFUL, RETRIALS = 0.02, 2
ANSWER_SECONDS = 120  # A wrong barrier hangs.
SHOWN_CELLS = 8


def use_checkout(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    from paddle_tune import _core

    if not Path(_core.__file__).resolve().is_relative_to(checkout):
        raise ValueError(f"it has no built paddle_tune: Python found {_core.__file__}")


class Build:
    """Lives in the checkout's process. The comparison calls its methods through a pipe."""

    def start(self, checkout: Path, configs: Path | None) -> str:
        use_checkout(checkout)
        import torch
        from suite import timing, trial

        import paddle_tune
        from paddle_tune import _core

        self.core, self.timing, self.trial_of = _core, timing, trial.trial_of
        if _core.gpu_count() <= timing.DEVICE:
            raise ValueError(f"this needs a GPU, and {_core.why_no_gpu()}")
        if configs:
            paddle_tune.load(configs)
        torch.manual_seed(0)
        torch.cuda.set_stream(torch.cuda.Stream())
        name, version = _core.device_info(timing.DEVICE)["name"], _core.build_info()
        return f"{checkout}: kernels {version['kernel_version']} on {name}"

    def runnable(self, chosen: list[Case]) -> list[Case]:
        from paddle_tune.torch import ops

        if hasattr(ops, "QuantizedWeight"):
            return chosen
        return [case for case in chosen if not (case.has("16bit") or case.op == "mlp")]

    def load(self, case: Case) -> None:
        self.graph = self.contender = self.trial = None  # Frees the last case's memory first.
        self.timing.release_memory()
        self.trial = self.trial_of(case)
        self.trial.ours(None)  # Packs the weights, while the other build does.

    def choose(self, case: Case) -> str | None:
        """None leaves it to each build: a layer has two configs, or the op-config file has one."""
        self.core.reset_counters()
        _, miss = self.core.stop_at_miss(lambda: self.trial.ours(None).call(0))
        if not miss or len(case.shapes) > 1:
            return None
        op, m, *rest = miss
        return self.core.untuned_config(op, case.m if self.core.bucket(case.m) == m else m, *rest)

    def prepare(self, config: str | None) -> None:
        self.contender = self.trial.ours(config)
        self.timing.checked_error(self.contender)

    def count_calls(self) -> int:
        return self.timing.calls_per_graph(self.contender, self.trial.between, GRAPH_US)

    def capture(self, calls: int) -> None:
        self.graph = self.timing.capture(self.contender, calls, self.trial.between)
        self.replay()  # The first one uploads the graph.

    def replay(self) -> float:
        return self.timing.lone_replay_us(self.graph)


def serve(pipe: Connection, server: type) -> None:
    build = server()
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(build, method)(*arguments))
        except Exception as error:
            pipe.send(Failure(f"{type(error).__name__}: {error}"))


class Failure(Exception):
    """A build raised an error, and may still answer."""


class Side:
    def __init__(self, name: str, server: type = Build) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, (self.pipe, theirs) = name, context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, server))
        self.process.start()
        theirs.close()

    def ask(self, method: str, *arguments: object) -> None:
        self.pipe.send((method, arguments))

    def answer(self) -> Any:
        if not self.pipe.poll(ANSWER_SECONDS):
            raise TimeoutError(f"the {self.name} hangs")
        try:
            return self.pipe.recv()
        except EOFError:
            raise ChildProcessError(f"the {self.name}'s process died") from None

    def call(self, method: str, *arguments: object) -> Any:
        self.ask(method, *arguments)
        return answers([self])[0]

    def close(self) -> None:
        self.process.kill()
        self.process.join()


def answers(sides: list[Side]) -> list[Any]:
    given = [side.answer() for side in sides]
    for side, answer in zip(sides, given, strict=True):
        if isinstance(answer, Failure):
            raise Failure(f"in the {side.name}, {answer}")
    return given


def call_both(sides: list[Side], method: str, *arguments: object) -> list[Any]:
    for side in sides:
        side.ask(method, *arguments)
    return answers(sides)


class Result(NamedTuple):
    case: Case
    config: str | None
    baseline_us: float
    ratio: float  # The candidate's time over the baseline's.


def paired_replays(sides: list[Side], calls: int) -> list[list[float]]:
    """Each side goes first in every other pair, so that drift in the clocks cancels."""
    call_both(sides, "capture", calls)
    pairs = []
    for turn in range(ROUNDS):
        step = -1 if turn % 2 else 1
        pairs.append([side.call("replay") / calls for side in sides[::step]][::step])
    return pairs


def ratio_of(pairs: list[list[float]]) -> float:
    by_order = [median(new / old for old, new in pairs[first::2]) for first in (0, 1)]
    return geometric_mean(by_order)


def compare(sides: list[Side], case: Case, own_configs: bool) -> Result:
    call_both(sides, "load", case)
    config = None if own_configs else sides[0].call("choose", case)
    call_both(sides, "prepare", config)
    pairs = paired_replays(sides, sides[0].call("count_calls"))
    return Result(case, config, median(old for old, _ in pairs), ratio_of(pairs))


def pooled(trials: list[Result]) -> Result:
    return trials[0]._replace(ratio=median(trial.ratio for trial in trials))


def report(results: list[Result]) -> tuple[str, bool]:
    """The tables, and whether the candidate is within the limits."""
    groups: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        groups[f"{result.case.op} {result.case.variant}"][result.case.regime].append(result.ratio)

    def figure(ratios: list[float]) -> str:
        mean = geometric_mean(ratios)
        is_slower = mean > REGIME_LIMIT or max(ratios) > CELL_LIMIT
        return f"{mean - 1:+.2%} ({max(ratios) - 1:+.1%}){' SLOWER' if is_slower else ''}"

    lines = [
        [name, *(figure(group[regime]) if regime in group else "" for regime in cases.REGIMES)]
        for name, group in groups.items()
    ]
    worst = [
        [str(each.case), f"{each.baseline_us:.1f}", f"{each.ratio - 1:+.1%}", each.config or ""]
        for each in sorted(results, key=lambda each: -each.ratio)[:SHOWN_CELLS]
    ]
    regimes = markdown(["more time: geometric mean (worst cell)", *cases.REGIMES], lines)
    cells = markdown(["worst cells", "baseline, us", "more time", "config"], worst)
    return f"{regimes}\n\n{cells}", "SLOWER" not in regimes


def in_new_processes(chosen: list[Case], args: argparse.Namespace) -> Iterator[Result]:
    with ExitStack() as stack:
        sides = [stack.enter_context(closing(Side(name))) for name in ("baseline", "candidate")]
        for side in sides:
            side.ask("start", getattr(args, side.name).resolve(), args.configs)
        notify("\n".join(answers(sides)))
        chosen[:] = sides[0].call("runnable", chosen)
        for case in chosen:
            try:
                yield compare(sides, case, args.own_configs)
            except Failure as failure:
                if "CUDA error" in str(failure):  # Every later case would fail too.
                    raise Failure(f"{case}: {failure}") from None
                notify(f"{case}: {failure}")


def run(chosen: list[Case], args: argparse.Namespace, trials: dict[Case, list[Result]]) -> None:
    deadline = time.monotonic() + args.budget

    def record(todo: list[Case], deadline: float) -> None:
        for result in in_new_processes(todo, args):
            trials.setdefault(result.case, []).append(result)
            if args.json:
                with args.json.open("a") as file:
                    print(json.dumps(result._asdict() | {"case": result.case._asdict()}), file=file)
            if time.monotonic() > deadline:
                break

    record(chosen, math.inf)
    doubtful = [case for case, (first,) in trials.items() if abs(first.ratio - 1) > DOUBTFUL]
    for turn in range(RETRIALS if doubtful else 0):
        if time.monotonic() < deadline:
            # Another order puts the weights elsewhere in memory.
            record(doubtful[:: 1 if turn % 2 else -1], deadline)
    if time.monotonic() > deadline:
        notify(f"out of time: some of the {len(doubtful)} doubtful cells have fewer trials")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, metavar="BASELINE", help="the older checkout")
    parser.add_argument("candidate", type=Path, metavar="CANDIDATE", help="the newer one")
    parser.add_argument(
        "--configs", type=Path, metavar="FILE", help="op-config file to put before the heuristic"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="add a line for each trial here")
    parser.add_argument(
        "--own-configs", action="store_true", help="let each build choose, as an untuned call does"
    )
    parser.add_argument(
        "--budget", type=float, default=math.inf, metavar="SECONDS", help="then try no cell again"
    )
    selection.add_arguments(parser)
    args = parser.parse_args()
    try:
        chosen = selection.chosen_cases(args)
    except ValueError as error:
        parser.error(str(error))
    trials: dict[Case, list[Result]] = {}
    finished = False
    try:
        run(chosen, args, trials)
        finished = True
    except (Failure, OSError) as error:
        notify(f"compare_builds: {error}")
    results = list(map(pooled, trials.values()))
    if not results:
        return 1
    tables, passed = report(results)
    print(f"{tables}\n\n{len(results)} of {len(chosen)} cells were compared.")
    return 0 if passed and finished and len(results) == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
