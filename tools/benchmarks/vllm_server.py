"""Times whole models in vLLM: on its default kernels, on Humming's and on ours.

    python tools/benchmarks/vllm_server.py dense [--json FILE]

MODEL is a checkpoint's folder, or a name for random GPTQ weights in groups of 128: "dense" has
Qwen3-8B's sizes, "moe" has 24 layers of Qwen3-30B-A3B's, and "small_moe" is for a quick check.
The engines start side by side, load one at a time while the others wait, and then take turns on
one card. paddle_tune_untuned has no op-config file, and paddle_tune_unfused runs an MLP's layers
apart. This measures only loading:

    vllm_server.py dense --only-loading --untuned --kernels default paddle_tune

A step is the difference between generating 104 and 8 tokens, over 96. A slow host can hide the
card's part of that, so a last table has the time of a step's CUDA graph alone.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from suite.summary import markdown

import paddle_tune
from paddle_tune.checkpoint import Checkpoint

HEAD, GROUPSIZE = 128, 128
FEW_TOKENS, MANY_TOKENS, DECODE_PROMPT = 8, 104, 32
GRAPH_REPLAYS = 20
# Layers, hidden size, heads, key-value heads, intermediate size, experts, top_k and vocabulary.
SIZES = {
    "dense": (36, 4096, 32, 8, 12288, 0, 0, 32000),
    "moe": (24, 2048, 32, 4, 768, 128, 8, 32000),
    "small_moe": (2, 256, 2, 2, 256, 8, 2, 1024),
}
PEERS = {"default": {}, "humming": {"linear_backend": "humming", "moe_backend": "humming"}}
UNTUNED = "_untuned"
OURS: dict[str, dict[str, Any]] = {
    "paddle_tune": {},
    "paddle_tune_fp8": {"input_format": "fp8"},
    f"paddle_tune{UNTUNED}": {},
    f"paddle_tune_fp8{UNTUNED}": {"input_format": "fp8"},
    "paddle_tune_unfused": {"fuse_mlps": False},
}
START = time.monotonic()


def write_model(folder: Path, name: str) -> None:
    """Layers add little to the embedding, so values stay finite and routing follows the token."""
    layers, hidden, heads, kv_heads, width, experts, top_k, vocabulary = SIZES[name]
    rng = np.random.default_rng(0)
    nibbles = rng.integers(1, 16, (2, hidden * max(width, heads * HEAD)), np.uint8)  # Around 8.
    words = (nibbles[0] | nibbles[1] << 4).view(np.int32)

    def floats(*shape: int, spread: float) -> Any:
        return (spread * rng.standard_normal(shape, np.float32)).astype(ml_dtypes.bfloat16)

    def linear(layer: str, n: int, k: int) -> dict[str, Any]:
        start = rng.integers(len(words) - n * k // 8)
        scales = rng.uniform(0.05, 0.1, (k // GROUPSIZE, n)) / k**0.5
        return {
            f"{layer}.qweight": words[start : start + n * k // 8].reshape(k // 8, n),
            f"{layer}.qzeros": np.full((k // GROUPSIZE, n // 8), 0x77777777, np.int32),
            f"{layer}.scales": scales.astype(np.float16),
            f"{layer}.g_idx": np.arange(k, dtype=np.int32) // GROUPSIZE,
        }

    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    norms |= {"self_attn.q_norm": HEAD, "self_attn.k_norm": HEAD}
    for index in range(layers):
        tensors = {f"{it}.weight": np.ones(size, ml_dtypes.bfloat16) for it, size in norms.items()}
        for part, count in ("q", heads), ("k", kv_heads), ("v", kv_heads):
            tensors |= linear(f"self_attn.{part}_proj", count * HEAD, hidden)
        tensors |= linear("self_attn.o_proj", hidden, heads * HEAD)
        if experts:
            tensors["mlp.gate.weight"] = floats(experts, hidden, spread=hidden**-0.5)
        for mlp in [f"mlp.experts.{it}" for it in range(experts)] or ["mlp"]:
            tensors |= linear(f"{mlp}.gate_proj", width, hidden)
            tensors |= linear(f"{mlp}.up_proj", width, hidden)
            tensors |= linear(f"{mlp}.down_proj", hidden, width)
        named = {f"model.layers.{index}.{key}": it for key, it in tensors.items()}
        save_file(named, folder / f"layer-{index}.safetensors")
    ends = {
        "model.embed_tokens.weight": floats(vocabulary, hidden, spread=1),
        "model.norm.weight": np.ones(hidden, ml_dtypes.bfloat16),
        "lm_head.weight": floats(vocabulary, hidden, spread=hidden**-0.5),
    }
    save_file(ends, folder / "ends.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUPSIZE}
    config = {
        "model_type": "qwen3_moe" if experts else "qwen3",
        "architectures": ["Qwen3MoeForCausalLM" if experts else "Qwen3ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": HEAD,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
        "quantization_config": settings | {"sym": True, "desc_act": False},
    }
    if experts:
        config |= {"num_experts": experts, "num_experts_per_tok": top_k}
        config |= {"moe_intermediate_size": width, "norm_topk_prob": True}
    (folder / "config.json").write_text(json.dumps(config))


def engine_flags(kernels: str, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    prompts, length = args.prefill
    flags = {
        "model": str(folder),
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": max(length, DECODE_PROMPT) + MANY_TOKENS,
        "max_num_seqs": max(*args.batches, prompts),
        "max_num_batched_tokens": prompts * length,
        "gpu_memory_utilization": 0.05,  # Only what must be free at the start.
        "kv_cache_memory_bytes": 4 * 2**30,
        "attention_backend": "TRITON_ATTN",
        "compilation_config": {"cudagraph_capture_sizes": args.batches},
        "kernel_config": {"enable_flashinfer_autotune": False, "enable_cutedsl_warmup": False},
    } | args.engine_args
    flags["kernel_config"] = flags["kernel_config"] | PEERS.get(kernels, {})
    if kernels in OURS:
        settings = OURS[kernels] | {
            "op_configs": None if kernels.endswith(UNTUNED) else args.configs
        }
        flags |= {"quantization": "paddle_tune", "additional_config": {"paddle_tune": settings}}
    return flags


def run_engine(kernels: str, args: argparse.Namespace, pipe: Any) -> None:
    """Pauses before and after loading, sends what start-up showed, and then times when asked."""
    os.dup2(2, 1)  # vLLM logs to stdout.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if kernels.endswith(UNTUNED):
        os.environ.pop("FLAGS_fastdeploy_op_configs", None)
    import torch
    from vllm import LLM, SamplingParams
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    folder, args.configs = pipe.recv()
    flags = engine_flags(kernels, folder, args)
    facts: dict[str, Any] = {}
    load_model, has_gpu = BaseModelLoader.load_model, torch.cuda.is_available()

    def pause() -> None:
        pipe.send(facts)
        pipe.recv()

    def timed_load(*given: Any, **named: Any) -> Any:
        if has_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        pause()
        start = time.perf_counter()
        model = load_model(*given, **named)
        if has_gpu:
            torch.cuda.synchronize()
            facts["weights_gib"] = torch.cuda.memory_allocated() / 2**30
            facts["loading_peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        facts["load_s"] = time.perf_counter() - start
        pause()
        return model

    BaseModelLoader.load_model = timed_load
    llm = LLM(**flags)
    vocabulary = llm.llm_engine.model_config.get_vocab_size()

    def generate(count: int, length: int, tokens: int, **more: Any) -> tuple[float, Any]:
        ids = np.random.default_rng(0).integers(vocabulary, size=(count, length)).tolist()
        sampling = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **more
        )
        start = time.perf_counter()
        outputs = llm.generate([{"prompt_token_ids": it} for it in ids], sampling, use_tqdm=False)
        return time.perf_counter() - start, outputs

    def step_ms(batch: int) -> float:
        few, many = (generate(batch, DECODE_PROMPT, it)[0] for it in (FEW_TOKENS, MANY_TOKENS))
        return 1e3 * (many - few) / (MANY_TOKENS - FEW_TOKENS)

    def graph_ms(batch: int) -> float:
        """Replays the last step's graph, which has all of the model but its head."""
        replay, replayed = torch.cuda.CUDAGraph.replay, []
        with patch.object(
            torch.cuda.CUDAGraph, "replay", lambda it: replayed.append(it) or replay(it)
        ):
            generate(batch, DECODE_PROMPT, (FEW_TOKENS + MANY_TOKENS) // 2)
        if not replayed or replayed[-2:] != replayed[-1:] * 2:  # A step is not one graph.
            return math.nan
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        for index in range(GRAPH_REPLAYS + 1):
            if index == 1:
                start.record()
            replayed[-1].replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / GRAPH_REPLAYS

    facts["tokens"] = [  # Of each prompt: the likeliest token at each step, with its logprob.
        [max((it.logprob, token) for token, it in step.items()) for step in out.outputs[0].logprobs]
        for batch in args.batches
        for out in generate(batch, DECODE_PROMPT, FEW_TOKENS, logprobs=1)[1]
    ]
    if has_gpu:
        torch.cuda.reset_peak_memory_stats()
    generate(*args.prefill, 1)
    if has_gpu:  # What a full card could not give to the KV cache.
        peak = torch.cuda.max_memory_allocated() - flags["kv_cache_memory_bytes"]
        facts |= {"peak_gib": peak / 2**30, "device": torch.cuda.get_device_name()}
    pipe.send(facts)
    while pipe.recv():
        times = {f"batch {it}": step_ms(it) for it in args.batches}
        times["prefill"] = 1e3 * generate(*args.prefill, 1)[0]
        graphs = {f"batch {it}": graph_ms(it) for it in args.batches if has_gpu}
        pipe.send({"rounds_ms": times, "graphs_ms": graphs})


@contextmanager
def engines(args: argparse.Namespace) -> Iterator[dict[str, Connection]]:
    """A pipe to each, by kernels. They import vLLM at once, and then wait for the model."""
    context, processes, pipes = multiprocessing.get_context("spawn"), [], {}
    try:
        for kernels in args.kernels:
            pipes[kernels], theirs = context.Pipe()
            process = context.Process(target=run_engine, args=(kernels, args, theirs))
            process.start()
            processes.append(process)
            theirs.close()
        yield pipes
    finally:
        for process in processes:
            process.kill()
            process.join()


def warm(folder: Path) -> None:
    """Every load finds the files in the page cache, with nothing left to write back."""
    buffer = bytearray(2**24)
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            with suppress(OSError):  # Some read-only file systems refuse it.
                os.fsync(file.fileno())
            while file.readinto(buffer):
                pass


def measure(
    pipes: dict[str, Connection], folder: Path, args: argparse.Namespace
) -> dict[str, dict[str, Any]]:
    """By kernels. An engine that fails has printed why, and is left out."""

    def tell_all(message: Any) -> None:
        for pipe in pipes.values():
            with suppress(ConnectionError):  # `answers` reports it.
                pipe.send(message)

    def answers(ask: bool) -> dict[str, Any]:
        """One engine after the other, each perhaps told to go on first."""
        given = {}
        for kernels, pipe in list(pipes.items()):
            try:
                if ask:
                    pipe.send(True)
                given[kernels] = pipe.recv()
            except (EOFError, ConnectionError):
                print(f"{kernels} has failed", file=sys.stderr)
                del pipes[kernels]
        return given

    tell_all((folder, args.configs))
    warm(folder)
    # Another engine's imports or compiling would slow a load, and most one that uses threads.
    answers(ask=False)
    progress("the engines are ready to load")
    loaded = answers(ask=True)
    progress("loaded in " + ", ".join(f"{it['load_s']:.2f} s ({k})" for k, it in loaded.items()))
    if args.only_loading:
        return loaded
    tell_all(True)
    started = answers(ask=False)
    progress("compiled")
    results = {name: it | {"rounds_ms": [], "graphs_ms": []} for name, it in started.items()}
    for _ in range(args.rounds):
        for kernels, timed in answers(ask=True).items():
            for key, times in timed.items():
                results[kernels][key].append(times)
    return {kernels: results[kernels] for kernels in pipes}


def progress(what: str) -> None:
    print(f"after {time.monotonic() - START:.0f} s: {what}", file=sys.stderr)


def tune(folder: Path, args: argparse.Namespace) -> None:
    top_k = Checkpoint(folder).config.get("num_experts_per_tok", 1)
    tokens = [*args.batches, args.prefill[0] * args.prefill[1]]
    tuned = (OURS[it] for it in args.kernels if it in OURS and not it.endswith(UNTUNED))
    for input_format in dict.fromkeys(it.get("input_format") for it in tuned):
        paddle_tune.ensure_tuned(
            folder,
            server="vllm",
            input_format=input_format,
            m=sorted({*tokens, *(top_k * it for it in tokens)}),
            output=args.configs,
        )


def logprob_distance(result: dict[str, Any], other: dict[str, Any]) -> float:
    """The mean over the steps at which both have the same context."""
    distances = []
    for steps, others in zip(result["tokens"], other["tokens"], strict=True):
        for (logprob, token), (other_logprob, other_token) in zip(steps, others, strict=True):
            distances.append(abs(logprob - other_logprob))
            if token != other_token:
                break
    return statistics.mean(distances)


def timings(results: dict[str, dict[str, Any]], key: str) -> tuple[list[str], list[list[str]]]:
    """A header and rows: the medians of the rounds, with our speed-up over the faster peer."""
    cells = list(next(iter(results.values()))[key][0])
    times = {
        kernels: {it: statistics.median(each[it] for each in result[key]) for it in cells}
        for kernels, result in results.items()
    }
    peers = [it for kernels, it in times.items() if kernels in PEERS]
    rows = []
    for kernels, own in times.items():
        rows.append(row := [kernels])
        for cell, ms in own.items():
            is_compared = peers and kernels not in PEERS
            gain = f" ({min(it[cell] for it in peers) / ms:.2f}x)" if is_compared else ""
            row.append(f"{ms:.2f}{gain}")
    for kernels, own in times.items():
        if untuned := times.get(kernels + UNTUNED):
            rows.append(
                [f"{kernels}, over untuned", *(f"{untuned[it] / own[it]:.2f}x" for it in own)]
            )
    return ["kernels", *(f"{it}, ms" for it in cells)], rows


def tables(results: dict[str, dict[str, Any]]) -> str:
    first = next(iter(results.values()))
    facts = {"load_s": "load, s", "weights_gib": "weights, GiB"}
    facts |= {"loading_peak_gib": "peak in loading, GiB", "peak_gib": "peak, GiB"}
    header = ["kernels", *(it for key, it in facts.items() if key in first)]
    rows = [
        [name, *(f"{it[key]:.2f}" for key in facts if key in it)] for name, it in results.items()
    ]
    if "rounds_ms" not in first:
        return markdown(header, rows)
    for row, result in zip(rows, results.values(), strict=True):
        row.append(f"{logprob_distance(result, first):.4f}")
    parts = [
        markdown([*header, "logprobs' distance"], rows),
        markdown(*timings(results, "rounds_ms")),
    ]
    if first["graphs_ms"][0]:
        parts += ["A step's CUDA graph alone:", markdown(*timings(results, "graphs_ms"))]
    return "\n\n".join(parts)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="MODEL", help=f"{', '.join(SIZES)} or a folder")
    parser.add_argument("--kernels", nargs="+", choices=[*PEERS, *OURS])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 128])
    parser.add_argument("--prefill", nargs=2, type=int, default=[16, 512], metavar=("N", "LENGTH"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--configs", help="the op-config file, which gets what it lacks")
    parser.add_argument("--untuned", action="store_true", help="tune nothing")
    parser.add_argument("--only-loading", action="store_true", help="compile and run nothing")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="JSON, for vllm.LLM")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if args.model not in SIZES and not Path(args.model).is_dir():
        parser.error(f"MODEL is {args.model}; give a folder, or one of {', '.join(SIZES)}")
    if min(args.rounds, *args.batches, *args.prefill) < 1:
        parser.error("--rounds, --batches and --prefill must be at least 1")
    if args.kernels is None:
        args.kernels = [*PEERS, "paddle_tune", "paddle_tune_fp8"]
        args.kernels += [f"paddle_tune{UNTUNED}"] * (not args.untuned and not args.only_loading)
    args.kernels = list(dict.fromkeys(args.kernels))
    with tempfile.TemporaryDirectory() as scratch, engines(args) as pipes:
        folder = Path(scratch if args.model in SIZES else args.model)
        if args.model in SIZES:
            write_model(folder, args.model)
            progress("the model is written")
        if not args.untuned:
            args.configs = args.configs or f"{scratch}/op_configs.txt"
            tune(folder, args)
            progress("tuned")
        results = measure(pipes, folder, args)
    if args.json:
        args.json.write_text(json.dumps({"model": args.model, "kernels": results}))
    if results:
        print(tables(results))
    return int(len(results) < len(args.kernels))


if __name__ == "__main__":
    sys.exit(main())
