"""Runs all that a release needs a GPU for: the tests, the sanitisers and every measurement.

It needs an installed CUDA build, torch, Triton and pytest, and many cores to compile the peers.
Each step's output goes to FOLDER/STEP.txt. Nothing else should use the GPU meanwhile.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[2]
GPU_TESTS = CHECKOUT / "tests" / "gpu"
STEP_SECONDS = 420  # A wrong barrier hangs.
PROCESSES = 14
WITHOUT_POOL = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]  # Every tensor then has its own bounds.
SHOWN_LINES = 80
OTHER_MOE_SIZES = [160, 6, 5120, 1536]  # DeepSeek-V2's, which are not among the expert cells.

Command = list[object]


class Step(NamedTuple):
    commands: list[Command]  # They run side by side.
    shown_lines: int = 1  # Of each, when it passes.


def python(*arguments: object) -> Command:
    return [sys.executable, *arguments]


def pytest(*arguments: object) -> Command:
    return python(
        "-m", "pytest", "-q", "--tb=short", "--durations=3", "-p", "no:cacheprovider", *arguments
    )


def shards(selection: str) -> list[Command]:
    """Processes that share out these GPU tests."""
    return [
        pytest(GPU_TESTS, "-k", selection, f"--shard={index}/{PROCESSES}")
        for index in range(PROCESSES)
    ]


def sanitised(tool: str, selection: str) -> Step:
    checker = [*WITHOUT_POOL, "compute-sanitizer", "--tool", tool]
    checker += ["--error-exitcode", "1", "--kernel-name", "kns=paddle_tune"]
    return Step([[*checker, *shard] for shard in shards(selection)], 2)


def steps(folder: Path) -> dict[str, Step]:
    tools, pretuned = CHECKOUT / "tools", folder / "pretuned.json"
    tests = [
        *shards("not past_four"),
        [*WITHOUT_POOL, *pytest(GPU_TESTS, "-k", "past_four")],  # Each takes gigabytes.
        pytest(CHECKOUT / "tests/tuning/test_workbench.py"),
        pytest(CHECKOUT / "tests/front_ends", "-k", "cuda"),
    ]
    memchecked = [
        "edges_of_its_buffers or same_bits_as or gives_nan or give_nan",
        "(ragged_rows and not (int8 or fp4 or zeros or channel or rounded))",
        "few_tokens_on_ragged or beside_nan_padding or (packing_codes and 1056)",
        "quantisers_bytes or bad_count or (ragged and (test_fp8_block or test_mixed_mm))",
    ]
    sixteen_bit = python(tools / "benchmark.py", "--json", folder / "16bit.json", "--op")
    sixteen_bit += ["gemm_16bit", "grouped_16bit", "moe_16bit", "mlp"]
    benchmark = python(tools / "benchmark.py", "--json", folder / "benchmark.json", "--op")
    benchmark += ["fp8int4", "fp8fp4", "fp8_block", "mixed_mm", "matmul", "gather_rows"]
    experts = python(tools / "benchmark.py", "--json", folder / "experts.json", "--op")
    experts += ["fp8int4_grouped", "fp8fp4_grouped", "moe"]
    other_experts = python(tools / "benchmark.py", "--json", folder / "other_experts.json")
    other_experts += ["--op", "fp8int4_grouped", "moe", "--variant", "g128", "--moe-sizes"]
    other_experts += OTHER_MOE_SIZES
    blocks = python(tools / "benchmarks/model_blocks.py", "--json", folder / "blocks.json")
    pretune = python("-m", "paddle_tune.pretune", "--model", "qwen3_8b", "--device", "gpu")
    example = python(CHECKOUT / "examples" / "sweep_triton.py")
    return {
        "tests": Step(tests),
        "memcheck": sanitised("memcheck", " or ".join(memchecked)),
        "racecheck": sanitised("racecheck", "barrier_in_few"),
        "16bit": Step([sixteen_bit], SHOWN_LINES),
        "benchmark": Step([benchmark], SHOWN_LINES),
        "experts": Step([experts], SHOWN_LINES),
        "other_experts": Step([other_experts], SHOWN_LINES),
        "blocks": Step([blocks], SHOWN_LINES),
        "overheads": Step([python(tools / "benchmarks/overheads.py")], SHOWN_LINES),
        "host_time": Step(
            [python(tools / "benchmarks/host_time.py", CHECKOUT, "--gpu")], SHOWN_LINES
        ),
        "pretune": Step([[*pretune, "--output", pretuned]]),
        "verify": Step([python("-m", "paddle_tune", "verify", pretuned, "--model", "qwen3_8b")]),
        "sweep": Step([[*example, "--folder", folder / "sweep"]]),
        "search": Step(
            [python(tools / "benchmarks/search_quality.py", folder / "search")], SHOWN_LINES
        ),
    }


def steps_on_models(
    folder: Path, moe_model: Path | None, checkpoint: Path | None
) -> dict[str, Step]:
    """Those that need files from outside the checkout."""
    found, tuned = {}, folder / "moe_model.json"
    if moe_model:
        command, model = python("-m", "paddle_tune"), ["--model", moe_model, "--groupsize", 128]
        found["moe_tune"] = Step([[*command, "fp8int4", *model, "--output", tuned]])
        found["moe_verify"] = Step([[*command, "verify", tuned, *model]])
    if checkpoint:
        found["logits"] = Step([python(CHECKOUT / "tools/checks/compare_logits.py", checkpoint)], 3)
    return found


def finish(process: subprocess.Popen[bytes], deadline: float) -> bool:
    try:
        return process.wait(max(deadline - time.monotonic(), 0)) == 0
    except subprocess.TimeoutExpired:
        print("still running at the time limit, and so ended")
        return False


def end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)


def run(step: Step, log: Path, seconds: float) -> bool:
    deadline, passed = time.monotonic() + seconds, True
    with contextlib.ExitStack() as stack, log.open("w") as written:
        running = []
        for command in step.commands:
            output = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            words = list(map(str, command))
            process = subprocess.Popen(words, stdout=output, stderr=output, start_new_session=True)
            stack.callback(end, process)
            running.append((process, output))
        for process, output in running:
            succeeded = finish(process, deadline)
            output.seek(0)
            lines = [line for line in output.read().splitlines() if "%|" not in line]
            print(*lines, sep="\n", file=written)
            print(*lines[-step.shown_lines if succeeded else -SHOWN_LINES :], sep="\n")
            passed &= succeeded
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new one, for the results")
    names = [*steps(Path()), *steps_on_models(Path(), Path(), Path())]
    parser.add_argument("--only", nargs="+", choices=names, help="these steps")
    parser.add_argument(
        "--limit", type=float, default=STEP_SECONDS, metavar="SECONDS", help="of each step"
    )
    parser.add_argument(
        "--moe-model", type=Path, metavar="FOLDER", help="its config.json is tuned and verified"
    )
    parser.add_argument(
        "--checkpoint", type=Path, metavar="FOLDER", help="its logits are compared with the CPU's"
    )
    args = parser.parse_args()
    folder = args.folder.resolve()
    chosen = steps_on_models(folder, args.moe_model, args.checkpoint) | steps(folder)
    if lacking := [name for name in args.only or () if name not in chosen]:
        parser.error(
            f"{lacking[0]} needs {'--checkpoint' if lacking[0] == 'logits' else '--moe-model'}"
        )
    from paddle_tune import _core

    if _core.gpu_count() == 0:
        parser.exit(1, f"this needs a GPU, and {_core.why_no_gpu()}\n")
    failed, began = [], time.monotonic()
    try:
        args.folder.mkdir(parents=True)
        for name, step in chosen.items():
            if args.only is None or name in args.only:
                print(f"== {name}", flush=True)
                start = time.monotonic()
                if not run(step, args.folder / f"{name}.txt", args.limit):
                    failed.append(name)
                print(f"== {name} took {time.monotonic() - start:.0f} s", flush=True)
    except KeyboardInterrupt:
        parser.exit(130, f"interrupted; the finished steps are in {args.folder}\n")
    except OSError as error:
        parser.exit(2, f"{error.filename}: {error.strerror}\n")
    verdict = f"FAILED: {', '.join(failed)}" if failed else "passed"
    print(f"{_core.device_info(0)['name']}, {time.monotonic() - began:.0f} s: {verdict}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
