"""Times a block untuned, tuned by `paddle-tune tune`, and with the best of a wider search.

The block is that of model_blocks.py: our public ops between Triton's norms. It shares no code with
the tuner's own. "alone" has the configs that won before the tuner timed its block. The search tries
every candidate of every GEMM, and its best is timed afresh. It needs a GPU, torch and Triton.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch

CHECKOUT = Path(__file__).resolve().parents[2]
sys.path.append(str(CHECKOUT))  # For a build in place.

from suite import timing  # noqa: E402
from suite.blocks.layers import Served  # noqa: E402
from suite.blocks.model import Blocks  # noqa: E402
from suite.blocks.models import GROUPSIZE, Model  # noqa: E402

from paddle_tune import _core  # noqa: E402
from paddle_tune.store import config_file, log, ranges  # noqa: E402
from paddle_tune.store.tuning_key import TuningKey, parse_key  # noqa: E402
from paddle_tune.tuning.blocks.search import unfusing_suffixes  # noqa: E402

HEAD = 128
ERROR_BOUNDS = {"16bit": 1.5e-2, "fp8": 8e-2}  # Of an MLP, whose inner values are rounded.
SCREEN_ROUNDS, FINAL_ROUNDS, REPORT_ROUNDS, FINALISTS = 3, 11, 41, 3
LEAST_GAIN = 1.001

Choice = tuple[str, ...]  # A config for each key of a block.


class Rank(NamedTuple):
    """One rank's share of a model."""

    model: Model
    tp: int = 1

    def config(self) -> dict[str, object]:
        it, tp = self.model, self.tp
        fields = {
            "hidden_size": it.hidden,
            "head_dim": HEAD,
            "num_attention_heads": tp * it.queries // HEAD,
            "num_key_value_heads": tp * it.keys // HEAD,
            "intermediate_size": tp * it.intermediate,
            "vocab_size": 32000,
            "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": GROUPSIZE},
        }
        experts = {"num_local_experts": it.experts, "num_experts_per_tok": it.top_k}
        return {**fields, **(experts if it.top_k else {})}

    def expert_m(self, tokens: int) -> int:
        return _core.offsets_key_m(tokens * self.model.top_k, self.model.experts)


RANKS = {
    "qwen_14b": Rank(Model("Qwen2.5-14B", 4, 5120, 5120, 1024, 13824)),
    "mistral_24b": Rank(Model("Mistral-Small-24B, tp 2", 4, 5120, 2048, 512, 16384), 2),
    "minimax_m2": Rank(Model("MiniMax-M2, tp 4", 6, 3072, 1536, 256, 384, 256, 8), 4),
}


def tune(rank: Rank, folder: Path, args: argparse.Namespace) -> Path:
    """Runs the command that users run. Gives its file."""
    (folder / "config.json").write_text(json.dumps(rank.config()))
    output, largest = folder / "configs.json", max(args.m)
    device = "cpu" if timing.DEVICE == _core.CPU else "gpu"
    words = [folder, "--tp", rank.tp, "--for", "vllm", "--input-format", args.input_format]
    words += ["--device", device, "--output", output]
    if not args.every_m:
        words += ["--m-max", max(largest, rank.expert_m(largest) if rank.model.top_k else 0)]
    start = time.monotonic()
    command = [sys.executable, "-m", "paddle_tune", "tune", *map(str, words)]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"the tune failed: {done.stderr[-2000:]}")
    print(f"{rank.model.title}: `paddle-tune tune` took {time.monotonic() - start:.1f} s")
    for line in [*done.stderr.splitlines(), *done.stdout.splitlines()]:
        if "block" in line and "%|" not in line:
            print(f"  {line}", flush=True)
    return output


class Cell:
    """One model at one batch size."""

    def __init__(self, rank: Rank, blocks: Blocks, layers: Served, tokens: int) -> None:
        self.blocks = blocks
        x = torch.randn(tokens, rank.model.hidden, device="cuda", dtype=torch.bfloat16)
        self.contender = timing.returning(lambda _: blocks.run(layers, x), 1, blocks.error)
        self.device = _core.device_info(timing.DEVICE)["name"]
        _core.set_table([])
        _core.reset_counters()
        self.contender.call(0)  # Its misses are its keys. This also compiles Triton's kernels.
        missed = filter(None, (parse_key(text) for text, _ in _core.missed_keys()))
        self.calls = [  # Each with the very M that it looks up.
            key._replace(m=rank.expert_m(tokens) if "grouped" in key.op else tokens)
            for key in missed
        ]
        self.keys = [call._replace(m=_core.bucket(call.m)) for call in self.calls]
        self.gate_up = rank.model.shapes["gate_up"][1:]
        self.untuned = tuple(_core.untuned_config(*call, timing.DEVICE) for call in self.calls)

    def choice_in(self, entries: dict[TuningKey, str]) -> Choice:
        pairs = zip(self.keys, self.calls, strict=True)
        return tuple(ranges.ranges_of(entries[key], it.m, it.m)[0].config for key, it in pairs)

    def _select(self, choice: Choice) -> None:
        pairs = zip(self.keys, choice, strict=True)
        _core.set_table([(key.text, self.device, config) for key, config in pairs])

    def is_right(self, choice: Choice, bound: float) -> bool:
        """Each step of the last block, against float64."""
        self._select(choice)
        self.contender.bound = bound
        try:
            timing.checked_error(self.contender)
        except ValueError as error:
            print(f"  wrong: {choice}: {error}", flush=True)
            return False
        return True

    def time(self, choices: Sequence[Choice], rounds: int) -> dict[Choice, float]:
        """Microseconds a block, from new graphs."""
        timing.release_memory()
        graphs = {}
        for choice in dict.fromkeys(choices):
            self._select(choice)
            graphs[choice] = timing.capture(self.contender, 1, None)
        return timing.interleaved(graphs, self.blocks.model.timed_blocks, rounds)

    def search(self, start: Choice, seconds: float) -> Choice:
        """One GEMM at a time, until a pass changes nothing or ends past the time."""
        best, before, deadline = start, None, time.monotonic() + seconds
        while best != before and (before is None or time.monotonic() < deadline):
            before = best
            for place, call in enumerate(self.calls):
                configs = dict(_core.ranking(*call, timing.DEVICE))
                configs |= dict(_core.candidates(*call, timing.DEVICE))
                best = self._improved(best, place, list(configs))
                if (call.n, call.k) == self.gate_up:
                    for suffix in unfusing_suffixes(self.keys[place], "bfloat16"):
                        unfused = [f"{it} {suffix}" for it in (best[place], *configs)]
                        best = self._improved(best, place, unfused)
        return best

    def _improved(self, best: Choice, place: int, configs: Sequence[str]) -> Choice:
        trials = [(*best[:place], it, *best[place + 1 :]) for it in self._usable(place, configs)]
        screen = self.time([best, *trials], SCREEN_ROUNDS)
        final = self.time([best, *sorted(screen, key=screen.__getitem__)[:FINALISTS]], FINAL_ROUNDS)
        fastest = min(final, key=final.__getitem__)
        return fastest if final[best] > LEAST_GAIN * final[fastest] else best

    def _usable(self, place: int, configs: Sequence[str]) -> Iterator[str]:
        return (
            it for it in configs if not _core.why_unusable(*self.keys[place], timing.DEVICE, it)
        )


def measure(rank: Rank, args: argparse.Namespace) -> Iterator[dict[str, float]]:
    """Prints and gives the times at each batch size whose outputs are right."""
    with tempfile.TemporaryDirectory() as folder:
        path = tune(rank, Path(folder), args)
        tuned = {it.key: it.config for it in config_file.read(path).entries()}
        winners = (it for it in log.Reader(log.path_for(path)) if isinstance(it, log.Winner))
        alone = {it.key: it.entry for it in winners if not it.in_blocks}
    blocks = Blocks(rank.model)
    layers = Served(blocks.weights, rank.model.timed_blocks, args.input_format)
    for tokens in args.m:
        cell = Cell(rank, blocks, layers, tokens)
        choices = {"untuned": cell.untuned, "alone": cell.choice_in(alone)}
        choices["tuned"] = cell.choice_in(tuned)
        choices["searched"] = cell.search(choices["tuned"], args.search_seconds)
        bound = ERROR_BOUNDS[args.input_format]
        if not all(cell.is_right(choices[name], bound) for name in ("tuned", "searched")):
            continue
        timing.rest()
        times = cell.time(list(choices.values()), REPORT_ROUNDS)
        us = {name: times[choice] for name, choice in choices.items()}
        figures = ", ".join(f"{name} {it:.2f}" for name, it in us.items())
        print(f"  M={tokens}: {figures} us; {gains_of([us])}", flush=True)
        for call, ours, better in zip(
            cell.calls, choices["tuned"], choices["searched"], strict=True
        ):
            if ours != better:
                print(f"    {call.n}x{call.k}: {ours} -> {better}")
        yield us


def gains_of(rows: Sequence[dict[str, float]]) -> str:
    def mean(slower: str, faster: str) -> float:
        return geometric_mean(it[slower] / it[faster] for it in rows)

    behind = geometric_mean(it["tuned"] / min(it.values()) for it in rows) - 1
    return (
        f"tuned is {mean('untuned', 'tuned'):.3f}x untuned and {mean('alone', 'tuned'):.3f}x "
        f"alone, and {behind:.2%} behind the best"
    )


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(RANKS), help="these models")
    parser.add_argument("--m", nargs="+", type=int, default=[1, 8, 32, 128], help="batch sizes")
    parser.add_argument("--input-format", choices=list(ERROR_BOUNDS), default="16bit")
    parser.add_argument("--every-m", action="store_true", help="tune past the timed M too")
    parser.add_argument(
        "--search-seconds",
        type=float,
        default=1.5,
        help="a cell's search starts no pass after this",
    )
    args = parser.parse_args(words)
    torch.cuda.set_stream(torch.cuda.Stream())  # A graph cannot be captured on the default one.
    names = args.only or RANKS
    rows = [us for name in names for us in measure(RANKS[name], args)]
    if len(rows) < len(names) * len(args.m):
        return 1
    worst = min(it["untuned"] / it["tuned"] for it in rows)
    print(f"{len(rows)} cells on {_core.device_info(timing.DEVICE)['name']}: {gains_of(rows)}")
    print(f"in its worst cell, tuned is {worst:.3f}x untuned")
    return 0


if __name__ == "__main__":
    sys.exit(main())
