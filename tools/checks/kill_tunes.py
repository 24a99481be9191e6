"""Kills a CPU tune at random moments while it writes, and checks what is left each time.

The file must be valid, no saved winner may be lost, and a rerun must tune only the rest. Every
second tune adds to a file that is too large to be rewritten at each winner. The tunes
take turns: int4 and fp8 MoE models, whose entries have ranges of M, a served model, whose blocks
change saved entries, and sizes in each 4-bit format.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

CHECKOUT = Path(__file__).resolve().parents[2]
sys.path.append(str(CHECKOUT))  # For a build in place.

from paddle_tune import _core  # noqa: E402
from paddle_tune.cli import guarded  # noqa: E402
from paddle_tune.cli.arguments import positive_int  # noqa: E402
from paddle_tune.store import config_file, log, ranges  # noqa: E402
from paddle_tune.store.tuning_key import TuningKey  # noqa: E402

OP, EXPERTS = "scaled_gemm_f8_i4_f16", 3
DEVICE = _core.device_info(_core.CPU)["name"]
TIMEOUT_SECONDS = 120
LARGE_FILE_WINNERS = 3  # That its entries make share a rewrite. Their keys add one.


class Kind(NamedTuple):
    words: str
    ops: set[str]  # Those that the command must tune.
    quantization: dict[str, Any] | None = None  # Of the model, if it tunes one.


def with_experts(dense: str, *grouped: str) -> set[str]:
    return {dense, *(f"{op}.e{EXPERTS}" for op in grouped)}


MODEL = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 64}
MODEL |= {"num_hidden_layers": 1, "intermediate_size": 64, "moe_intermediate_size": 64}
MODEL |= {"num_experts": EXPERTS, "num_experts_per_tok": 2}
SIZES = f"--m 1 2 3 4 --n 32 --k 32 --experts {EXPERTS} --layout dense offsets masked"
KINDS = {
    "int4 model": Kind(
        "fp8int4 --m 32 64",
        with_experts(
            f"{OP}.g32.zeros", "fp8int4_grouped.g32.zeros", "fp8int4_grouped_masked.g32.zeros"
        ),
        {"quant_method": "awq", "group_size": 32},
    ),
    "fp8 model": Kind(
        "grouped --m 32 64 --layout dense offsets masked",
        with_experts("fp8_gemm", "fp8_grouped_offsets", "fp8_grouped_masked"),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
    "served model": Kind(
        "tune --for vllm --m 32 64",
        with_experts("int4_16bit.g32.zeros", "int4_16bit_grouped.g32.zeros"),
        {"quant_method": "awq", "group_size": 32},
    ),
    "int4": Kind(f"fp8int4 {SIZES}", with_experts(OP, "fp8int4_grouped", "fp8int4_grouped_masked")),
    "rounded": Kind(
        "fp8int4 --rounded --groupsize 128 --m-max 64 --n 32 --k 128", {"fp8int4_rounded.g128"}
    ),
    "mxfp4": Kind(
        f"fp8int4 --mxfp4 {SIZES}",
        with_experts("fp8fp4", "fp8fp4_grouped", "fp8fp4_grouped_masked"),
    ),
}


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise RuntimeError(complaint)


class Tune:
    """One output file, and the command that tunes into it."""

    def __init__(self, folder: str, kind: Kind, large: bool) -> None:
        self.kind = kind
        self.output = Path(tempfile.mkdtemp(dir=folder), "configs.json")
        self.log = Path(log.path_for(self.output))
        self.others: dict[str, str] = {}
        if large:
            value = config_file.compose([], {"ANOTHER_CARD": "kernel=" + "x" * 1000})
            if kind.words.startswith("tune"):  # It verifies every card's entries.
                value = "x" * 1000 + "\n"
            count = LARGE_FILE_WINNERS * config_file.REWRITE_PER_WINNER // len(value)
            self.others = {TuningKey(OP, 8, 16 * n, 32).text: value for n in range(1, count)}
            config_file.write(self.output, self.others)

    def start(self) -> subprocess.Popen[bytes]:
        program = ["-m", "paddle_tune"]
        words = [*self.kind.words.split(), "--device", "cpu", "--output", str(self.output)]
        if self.kind.quantization:
            model = self.output.with_name("config.json")
            model.write_text(json.dumps(MODEL | {"quantization_config": self.kind.quantization}))
            program = [str(Path(__file__).with_name("ranged_tune.py"))]
            words += ["--model", str(model)]
        return subprocess.Popen(
            [sys.executable, *program, *words],
            cwd=CHECKOUT,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )

    def finish(self, process: subprocess.Popen[bytes]) -> None:
        errors = process.communicate(timeout=TIMEOUT_SECONDS)[1]
        expect(process.returncode == 0, f"the tune failed: {errors.decode()[-500:]}")

    def await_first_write(self, process: subprocess.Popen[bytes]) -> None:
        """The log is there, and empty, all the while that the worker starts."""
        while not (self.log.exists() and self.log.stat().st_size) and process.poll() is None:
            time.sleep(0.001)

    def in_file(self) -> dict[str, str]:
        contents = config_file.read(self.output, missing_ok=True)
        expect(not contents.unreadable, f"the file is damaged: {contents.unreadable}")
        expect(self.others.items() <= contents.values.items(), "an earlier entry is lost")
        return {key: config for key, device, config in contents.rows if device == DEVICE}

    def logged(self) -> list[log.Winner]:
        return [it for it in log.Reader(self.log) if isinstance(it, log.Winner)]

    def decided(self) -> dict[str, set[int]]:
        """For each saved entry, the M that blocks have chosen."""
        saved = self.in_file()
        own = (it for it in self.logged() if saved.get(it.key.text) == it.entry)
        return {it.key.text: set(it.ms_in_blocks) for it in own}


@cache
def undisturbed(folder: str, name: str, large: bool) -> tuple[dict[str, set[int]], float]:
    """What `decided` gives after a whole tune, and the seconds from its first write to its last."""
    tune = Tune(folder, KINDS[name], large)
    process = tune.start()
    tune.await_first_write(process)
    start = time.time()
    tune.finish(process)
    saved = tune.in_file()
    ops = {key.partition("-")[0] for key in saved}
    expect(ops == tune.kind.ops, f"the {name} tune saved {sorted(ops)}")
    if tune.kind.quantization:
        expect(any(map(ranges.has_ranges, saved.values())), f"the {name} tune saved no ranges")
    return tune.decided(), max(tune.output.stat().st_mtime - start, 0)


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


def entries_of(winners: list[log.Winner]) -> dict[str, str]:
    return {it.key.text: it.entry for it in winners}


def check_and_rerun(tune: Tune, keys: dict[str, set[int]]) -> list[str]:
    """Returns words for the state in which the kill left the files."""
    saved, logged = tune.in_file(), tune.logged()
    # A winner is logged and then saved. In a large file, a few may wait to share a rewrite.
    most_unsaved = LARGE_FILE_WINNERS + 1 if tune.others else 1
    if logged and logged[-1].tokens:  # Those of one block are logged and saved together.
        most_unsaved = sum(it.tokens == logged[-1].tokens for it in logged)
    cuts = range(max(len(logged) - most_unsaved, 0), len(logged) + 1)
    expect(any(saved == entries_of(logged[:cut]) for cut in cuts), "a saved winner is lost")
    decided = tune.decided()
    states = {
        "fell between logging a winner and saving it": saved != entries_of(logged),
        "left a temporary file": Path(f"{tune.output}.tmp").exists(),
        "fell after the last save": decided == keys,
        "fell among the blocks": saved.keys() == keys.keys() and decided != keys,
        "left entries with ranges": any(map(ranges.has_ranges, saved.values())),
    }
    tune.finish(tune.start())
    tuned = tune.logged()[len(logged) :]
    alone, left = sorted(it.key.text for it in tuned if not it.tokens), sorted(keys - saved.keys())
    expect(alone == left, f"the rerun tuned {alone}, not {left}")
    again = {it.tokens for it in tuned} & {it.tokens for it in logged[:-most_unsaved] if it.tokens}
    expect(not again, f"the rerun timed the saved blocks of {again} tokens again")
    expect(tune.in_file() == saved | entries_of(tuned), "after the rerun, the file lacks a winner")
    expect(tune.decided() == keys, "after the rerun, a block is left")
    return [state for state, holds in states.items() if holds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=positive_int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance, states, kills = random.Random(args.seed), Counter[str](), 0
    with tempfile.TemporaryDirectory() as folder:
        turns = list(product(KINDS, (True, False)))
        while kills < args.kills:
            name, large = turns[kills % len(turns)]
            keys, seconds = undisturbed(folder, name, large)
            tune = Tune(folder, KINDS[name], large)
            if kill_after(tune, chance.uniform(0, seconds)):
                states.update(check_and_rerun(tune, keys))
                kills += 1
    print(f"{kills} kills: each file was valid, no saved winner was lost, each rerun did the rest")
    for state, count in states.most_common():
        print(f"{count:5} {state}")
    return 0


if __name__ == "__main__":
    sys.exit(guarded(main))
