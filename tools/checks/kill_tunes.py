"""Kills a CPU tune at random moments while it writes, and checks what is left each time.

The file must be valid, no saved winner may be lost, and a rerun must tune only the rest. Every
second tune adds to a file that is too large to be rewritten at each winner. The tunes
are of dense and grouped layers, with int4 and MXFP4 weights in turn.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
sys.path.append(str(CHECKOUT))  # For a build in place.

from paddle_tune import _core  # noqa: E402
from paddle_tune.cli import guarded  # noqa: E402
from paddle_tune.cli.arguments import positive_int  # noqa: E402
from paddle_tune.store import config_file, log  # noqa: E402
from paddle_tune.store.cell import Cell  # noqa: E402

OP, RUNGS, N, K, EXPERTS = "scaled_gemm_f8_i4_f16", (1, 2, 3, 4), 32, 32, 3
LAYOUTS = "dense", "offsets", "masked"
OPS_BY_FLAG = {
    "--groupsize=-1": [OP, f"fp8int4_grouped.e{EXPERTS}", f"fp8int4_grouped_masked.e{EXPERTS}"],
    "--mxfp4": ["fp8fp4", f"fp8fp4_grouped.e{EXPERTS}", f"fp8fp4_grouped_masked.e{EXPERTS}"],
}
DEVICE = _core.device_info(_core.CPU)["name"]
TIMEOUT_SECONDS = 120
LARGE_FILE_WINNERS = 3  # That its entries make share a rewrite. Their keys add one.


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise RuntimeError(complaint)


class Tune:
    """One output file, and the command that tunes into it."""

    def __init__(self, folder: str, large: bool, flag: str = "--groupsize=-1") -> None:
        self.flag = flag
        self.keys = {Cell(op, m, N, K).key for op in OPS_BY_FLAG[flag] for m in RUNGS}
        self.output = Path(tempfile.mkdtemp(dir=folder), "configs.json")
        self.log = Path(log.path_for(self.output))
        self.others: dict[str, str] = {}
        if large:
            value = config_file.compose([], {"ANOTHER_CARD": "kernel=" + "x" * 1000})
            count = LARGE_FILE_WINNERS * config_file.REWRITE_PER_WINNER // len(value)
            self.others = {Cell(OP, 8, 16 * n, K).key: value for n in range(1, count)}
            config_file.write(self.output, self.others)

    def start(self) -> subprocess.Popen[bytes]:
        words = ["--m", *RUNGS, "--n", N, "--k", K, "--experts", EXPERTS, "--layout", *LAYOUTS]
        words += [self.flag, "--output", self.output]
        return subprocess.Popen(
            [sys.executable, "-m", "paddle_tune.fp8int4", "--device", "cpu", *map(str, words)],
            cwd=CHECKOUT,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )

    def finish(self, process: subprocess.Popen[bytes]) -> None:
        errors = process.communicate(timeout=TIMEOUT_SECONDS)[1]
        expect(process.returncode == 0, f"the tune failed: {errors.decode()[-500:]}")

    def await_first_write(self, process: subprocess.Popen[bytes]) -> None:
        while not self.log.exists() and process.poll() is None:
            time.sleep(0.001)

    def in_file(self) -> dict[str, str]:
        contents = config_file.read(self.output, missing_ok=True)
        expect(not contents.unreadable, f"the file is damaged: {contents.unreadable}")
        expect(self.others.items() <= contents.values.items(), "an earlier entry is lost")
        return {key: config for key, device, config in contents.rows if device == DEVICE}

    def logged(self) -> list[tuple[str, str]]:
        records = log.Reader(self.log)
        return [(it.cell.key, it.config) for it in records if isinstance(it, log.Winner)]


def writing_seconds(tune: Tune) -> float:
    """From an undisturbed tune's first write to its last."""
    process = tune.start()
    tune.await_first_write(process)
    start = time.time()
    tune.finish(process)
    return max(tune.output.stat().st_mtime - start, 0)


def kill_after(tune: Tune, seconds: float) -> bool:
    """False if the tune had ended by then."""
    with tune.start() as process:
        try:
            tune.await_first_write(process)
            time.sleep(seconds)
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.wait() != -signal.SIGKILL:
            tune.finish(process)
    return process.returncode == -signal.SIGKILL


def check_and_rerun(tune: Tune) -> list[str]:
    """Returns words for the state in which the kill left the files."""
    saved, logged = tune.in_file(), tune.logged()
    # A winner is logged and then saved. In a large file, a few may wait to share a rewrite.
    most_unsaved = LARGE_FILE_WINNERS + 1 if tune.others else 1
    expect(set(logged[:-most_unsaved]) <= saved.items() <= set(logged), "a saved winner is lost")
    states = {
        "fell between logging a winner and saving it": len(saved) < len(logged),
        "left a temporary file": Path(f"{tune.output}.tmp").exists(),
        "fell after the last save": saved.keys() == tune.keys,
    }
    tune.finish(tune.start())
    tuned = tune.logged()[len(logged) :]
    left = sorted(tune.keys - saved.keys())
    expect(sorted(key for key, _ in tuned) == left, f"the rerun tuned {tuned}, not {left}")
    expect(tune.in_file() == saved | dict(tuned), "after the rerun, the file lacks a winner")
    return [state for state, holds in states.items() if holds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=positive_int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance, states, kills = random.Random(args.seed), Counter[str](), 0
    with tempfile.TemporaryDirectory() as folder:
        seconds = [writing_seconds(Tune(folder, large)) for large in (False, True)]
        while kills < args.kills:
            large = kills % 2 == 0
            tune = Tune(folder, large, list(OPS_BY_FLAG)[kills // 2 % 2])
            if kill_after(tune, chance.uniform(0, seconds[large])):
                states.update(check_and_rerun(tune))
                kills += 1
    print(f"{kills} kills: each file was valid, no saved winner was lost, each rerun did the rest")
    for state, count in states.most_common():
        print(f"{count:5} {state}")
    return 0


if __name__ == "__main__":
    sys.exit(guarded(main))
