"""Sweeps three Triton kernels, and sets each shape's best config beside PyTorch's own kernel.

    python examples/sweep_triton.py [--quick] [--force] [--folder FOLDER]

It needs torch and Triton. Every config is checked against float64 before it is timed. Without a
GPU, TRITON_INTERPRET=1 and --quick run it on the CPU, where the times mean nothing (Triton 3.6's
interpreter needs NumPy below 2.4).
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

import torch
import triton
import triton_kernels as kernels
from torch.nn import functional

import paddle_tune

DEVICE = "cpu" if triton.knobs.runtime.interpret else "cuda"
HEADS, WIDTH = 12, 64
TOKENS = (128, 1024, 8192, 28672)


def table(names, *rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


def random(*shape, scale=1.0):
    return torch.randn(shape, device=DEVICE, dtype=torch.float16) * scale


def weights(n, k):
    return random(n, k, scale=k**-0.5)


def in_float64(function):
    return lambda shape, *tensors: function(shape, *(tensor.double() for tensor in tensors))


def torch_gemm_bias(shape, x, w, bias):
    return functional.linear(x, w, bias)


GEMM_BIAS = {
    "name": "gemm_bias",
    "shapes": [
        {"M": m, "N": n, "K": k} for n, k in ((2304, 768), (768, 768), (768, 1152)) for m in TOKENS
    ],
    "configs": table(
        "block_m block_n block_k num_warps num_stages",
        (128, 128, 64, 4, 3),
        (128, 128, 64, 8, 3),
        (128, 256, 64, 8, 3),
        (128, 256, 64, 8, 4),
        (128, 64, 64, 4, 4),
        (64, 128, 64, 4, 5),
        (64, 64, 128, 4, 4),
        (64, 32, 128, 4, 5),
    ),
    "build": lambda config, shape: partial(kernels.gemm_bias, **config),
    "inputs": lambda s: (random(s["M"], s["K"]), weights(s["N"], s["K"]), random(s["N"])),
    "reference": in_float64(torch_gemm_bias),
    "baseline": torch_gemm_bias,
    "flops": lambda s: 2 * s["M"] * s["N"] * s["K"],
}


def torch_geglu(shape, x, w):
    gate, value = functional.linear(x, w).chunk(2, dim=1)
    return functional.gelu(gate) * value


GEGLU = {
    "name": "geglu",
    "shapes": {"M": TOKENS, "N": [1152], "K": [768]},
    "configs": table(
        "block_m block_n block_k num_warps num_stages",
        (128, 64, 64, 4, 3),
        (128, 64, 64, 8, 3),
        (128, 128, 64, 8, 3),
        (128, 128, 64, 8, 4),
        (64, 64, 64, 4, 4),
        (64, 32, 128, 4, 4),
    ),
    "build": lambda config, shape: partial(kernels.geglu, **config),
    "inputs": lambda s: (random(s["M"], s["K"]), weights(2 * s["N"], s["K"])),
    "reference": in_float64(torch_geglu),
    "baseline": torch_geglu,
    "flops": lambda s: 4 * s["M"] * s["N"] * s["K"],
}


def lengths_of(batch, length):
    """Evenly from the whole length down to half of it."""
    return torch.linspace(length, length // 2, batch, device=DEVICE).int()


def visible(batch, length, window):
    """[batch, 1, queries, keys]. Without a window, one row serves all the queries."""
    lengths = lengths_of(batch, length).view(-1, 1, 1, 1)
    keys = torch.arange(length, device=DEVICE)
    if window is None:
        return keys < lengths
    centres = torch.minimum(keys[:, None], lengths - 1)
    return (keys < lengths) & ((keys - centres).abs() <= window)


@cache
def additive_mask(batch, length, window):
    """Made once, so that PyTorch's time does not include it."""
    return torch.where(visible(batch, length, window), 0.0, -torch.inf).half()


def attention_inputs(shape):
    q, k, v = (random(shape["batch"], HEADS, shape["length"], WIDTH) for _ in range(3))
    return q, k, v, lengths_of(shape["batch"], shape["length"])


def exact_attention(shape, q, k, v, lengths):
    def one_sequence(q, k, v, seen):
        scores = q.double() @ k.double().mT / WIDTH**0.5
        return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v.double()

    return torch.stack(list(map(one_sequence, q, k, v, visible(**shape))))


def torch_attention(shape, q, k, v, lengths):
    return functional.scaled_dot_product_attention(q, k, v, additive_mask(**shape))


def attention_flops(shape):
    """Only the pairs of a query and a key that it sees."""
    pairs = visible(**shape).expand(-1, -1, shape["length"], -1).sum()
    return 4 * HEADS * WIDTH * int(pairs)


ATTENTION = {
    "name": "attention",
    "shapes": [
        {"batch": batch, "length": length, "window": window}
        for batch, length in ((32, 1024), (32, 128), (4, 128))
        for window in (None, 65)
    ],
    "configs": table(
        "block_q block_k num_warps num_stages",
        (64, 64, 4, 3),
        (64, 64, 4, 2),
        (64, 32, 4, 3),
        (64, 128, 4, 2),
        (128, 64, 8, 3),
        (128, 128, 8, 2),
    ),
    "build": lambda config, shape: partial(kernels.attention, window=shape["window"], **config),
    "inputs": attention_inputs,
    "reference": exact_attention,
    "baseline": torch_attention,
    "flops": attention_flops,
}

SWEEPS = (GEMM_BIAS, GEGLU, ATTENTION)
SMALL_SHAPES = {
    "gemm_bias": [{"M": 70, "N": 144, "K": 80}],
    "geglu": [{"M": 70, "N": 144, "K": 80}],
    "attention": [{"batch": 2, "length": 80, "window": window} for window in (None, 9)],
}


def compile_ahead(sweeps):
    """On all cores. A config that does not compile fails again in its sweep, which logs it."""
    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for sweep in sweeps:
            shape = SMALL_SHAPES[sweep["name"]][0]
            for config in sweep["configs"]:
                # Triton's key holds the keywords' order, and a sweep gives them sorted.
                sweep["build"](dict(sorted(config.items())), shape)(
                    *sweep["inputs"](shape), warmup=True
                )


def words(parameters):
    return " ".join(f"{name}={value}" for name, value in parameters.items())


def show(name, results):
    print(f"\n{name:34}{'us':>9}{'TFLOPS':>9}{'torch us':>9}{'TFLOPS':>9}  clock  best config")
    for it in results:
        figures = it.us, it.tflops, it.baseline_us, it.baseline_tflops
        numbers = "".join(f"{value:9.1f}" if value else f"{'-':>9}" for value in figures)
        best = words(it.config) if it.config else "every config failed"
        print(f"{words(it.shape):34}{numbers}  {it.clock or '-':5}  {best}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="small shapes, and two configs each")
    parser.add_argument("--force", action="store_true", help="tune again what is tuned already")
    parser.add_argument("--folder", type=Path, default=Path(), help="for the files written")
    args = parser.parse_args()
    if DEVICE == "cuda" and not torch.cuda.is_available():
        parser.error(
            "torch sees no GPU; to try it on the CPU, set TRITON_INTERPRET=1, with --quick"
        )
    sweeps = SWEEPS
    if args.quick:
        sweeps = [
            {**it, "shapes": SMALL_SHAPES[it["name"]], "configs": it["configs"][:2]}
            for it in SWEEPS
        ]
    if DEVICE == "cuda":
        compile_ahead(sweeps)
    args.folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)

    results = {}
    for sweep in sweeps:
        results[sweep["name"]] = paddle_tune.sweep(
            **sweep,
            tolerance=3e-3,
            output=args.folder / "sweep_configs.json",
            force=args.force,
            device="gpu" if DEVICE == "cuda" else "cpu",
        )
        show(sweep["name"], results[sweep["name"]])
    summary = {name: list(map(asdict, each)) for name, each in results.items()}
    (args.folder / "tune_results.json").write_text(json.dumps(summary, indent=2) + "\n")
    failures = sum(len(it.failures) for each in results.values() for it in each)
    print(f"\nFailures: {failures}. Wrote tune_results.json and sweep_configs.json.")
    return int(any(it.config is None for each in results.values() for it in each))


if __name__ == "__main__":
    sys.exit(main())
