"""Fuzzes all that parses outside data, and every op's call, guided by coverage. Needs atheris.

State dicts are fuzzed only where torch is installed.
Each input that raises anything but a clean refusal is saved, once for each place that raises.
`sanitize.py fuzz` runs this on a core whose coverage and undefined behaviour count too.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
with atheris.instrument_imports(include=["paddle_tune"]):
    from fuzz_targets import TARGETS

MEMORY = "/dev/shm"  # Targets write a file at each run.

# Mutating bytes seldom keeps JSON valid, so half of the mutations swap a whole value.
TOKEN = re.compile(rb'"(?:[^"\\]|\\.)*"(?!\s*:)|\[[^][]*\]|true|false|null')
NUMBER = re.compile(rb"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
NUMBERS = [0, -1, 1, 2, 3, 4, 8, 16, 64, 128, 0.5, 1e-320, 1e-30, 1e30, 1e308, 10**400]
NUMBERS += [2**power - less for power in (16, 24, 30, 31, 63, 64) for less in (0, 1, 16)]
OTHERS: list[object] = [None, True, False, [], [0], [[1]], {}, -(2**31), float("nan"), float("inf")]
OTHERS += ["", "7", "\0", "\ud800", "\u2028", "é\n"]


def mutate(data: bytes, longest: int, seed: int) -> bytes:
    chance = random.Random(seed)
    pattern = chance.choice([NUMBER, TOKEN])
    found = list(pattern.finditer(data))
    if not found or chance.random() < 0.5:
        return bytes(atheris.Mutate(data, longest))
    old = chance.choice(found)
    values = NUMBERS if pattern is NUMBER and chance.random() < 0.8 else OTHERS
    new, start, end = json.dumps(chance.choice(values)).encode(), old.start(), old.end()
    if old[0][0] == new[0] == ord('"') and chance.random() < 0.5:  # Into the string.
        start = end = chance.randrange(start + 1, end)
        new = new[1:-1]
    return (data[:start] + new + data[end:])[:longest]


def fuzz(name: str, seconds: int, folder: Path, scratch: str) -> None:
    """Ends the process, as libFuzzer does."""
    target, corpus = TARGETS[name], folder / "corpus" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    os.dup2(os.open(folder / f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.chdir(scratch)
    places = set()

    def attempt(data: bytes) -> None:
        try:
            target.read(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if place not in places:
                places.add(place)
                (folder / f"finding-{name}-{place}").write_bytes(data)
                traceback.print_exc()

    flags = [f"-max_total_time={seconds}", f"-artifact_prefix={folder}/finding-{name}-"]
    flags += ["-timeout=10", "-max_len=4096", "-len_control=0", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], attempt, custom_mutator=mutate)
    atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seconds", type=int, default=30, help="for each target (default: 30)")
    parser.add_argument("--output", type=Path, help="keeps the corpus from run to run")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error(f"--seconds is {options.seconds}; give 1 or more")
    folder = (options.output or Path(tempfile.mkdtemp(prefix="paddle_tune-fuzz-"))).resolve()
    failed = False
    for name in options.only:
        for old in folder.glob(f"finding-{name}-*"):  # A mended one stays as a seed.
            old.rename(folder / "corpus" / name / old.name)
        with tempfile.TemporaryDirectory(dir=MEMORY if os.path.isdir(MEMORY) else None) as scratch:
            arguments = name, options.seconds, folder, scratch
            process = multiprocessing.get_context("fork").Process(target=fuzz, args=arguments)
            process.start()
            process.join()
        log = folder / f"{name}.log"
        runs = re.search(r"number_of_executed_units: (\d+)", log.read_text(errors="replace"))
        findings = sorted(folder.glob(f"finding-{name}-*"))
        print(f"{name}: {runs[1] if runs else 'unknown'} runs, {len(findings)} findings; see {log}")
        print("".join(f"  {path}\n" for path in findings), end="", flush=True)
        failed |= bool(findings or process.exitcode)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
