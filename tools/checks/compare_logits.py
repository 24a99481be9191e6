"""Checks that a 4-bit checkpoint gives the same logits on the GPU as on the CPU.

The yardstick is the error of fp8 activations: how far the CPU's logits lie from those of a float32
model with the same 4-bit weights. That model keeps our MoE layers, which only tightens the check.
Needs torch and transformers, and no Paddle.
"""

import argparse
import copy
import runpy
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

from paddle_tune.torch.nn import W4A8Linear

CHECKOUT = Path(__file__).resolve().parents[2]
DECODE_STEPS = 32
# Once two runs round one activation differently, their errors become independent, and add in
# squares. Each run must still be as close to float32 as the other.
MOST_BETWEEN, MOST_FROM_FLOAT32 = 1.5, 1.25


def in_float32(model: torch.nn.Module) -> torch.nn.Module:
    """A copy with ordinary linear layers. fp8 holds an identity matrix exactly."""
    model = copy.deepcopy(model).float()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, W4A8Linear):
            bias, layer.bias = layer.bias, None
            linear = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
            weight = layer(torch.eye(layer.in_features, dtype=torch.float16)).T.float()
            linear.weight = torch.nn.Parameter(weight)
            linear.bias = None if bias is None else torch.nn.Parameter(bias)
            model.set_submodule(name, linear)
    return model


@torch.no_grad()
def logits_of(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """A prefill, then decode steps. A row's mean is taken off, since softmax ignores it."""
    steps, cache, rows = [len(tokens) - DECODE_STEPS] + [1] * DECODE_STEPS, None, []
    for step in tokens.to(model.device).split(steps):
        result = model(step[None], past_key_values=cache, use_cache=True)
        cache = result.past_key_values
        rows.append(result.logits[0].float().cpu())
    logits = torch.cat(rows)
    return logits - logits.mean(dim=1, keepdim=True)


def distance(logits: torch.Tensor, others: torch.Tensor) -> float:
    """The mean of each token's relative error."""
    return float(((logits - others).norm(dim=1) / others.norm(dim=1)).mean())


def report(ours: torch.Tensor, cpu: torch.Tensor, exact: torch.Tensor, device: str) -> bool:
    agree = True
    for part, rows in ("prefill", slice(-DECODE_STEPS)), ("decode", slice(-DECODE_STEPS, None)):
        fp8_error = distance(cpu[rows], exact[rows])
        between, own = distance(ours[rows], cpu[rows]), distance(ours[rows], exact[rows])
        same = (ours[rows].argmax(1) == cpu[rows].argmax(1)).float().mean()
        print(
            f"{part}: {device} to cpu {between:.4f}, {device} to float32 {own:.4f}, "
            f"cpu to float32 {fp8_error:.4f}; same top token {same:.0%} of {len(ours[rows])}"
        )
        agree &= between <= MOST_BETWEEN * fp8_error and own <= MOST_FROM_FLOAT32 * fp8_error
    print("within the error of fp8 activations" if agree else "FAILED: the logits differ")
    return agree


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a 4-bit checkpoint, with its tokenizer")
    parser.add_argument("--layers", type=int, help="keep only the first so many")
    parser.add_argument("--text", type=Path, default=CHECKOUT / "LICENSE", help="a file to read")
    parser.add_argument("--tokens", type=int, default=288)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args(words)
    if arguments.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu tries the rest")
    if arguments.layers is not None and arguments.layers < 1:
        parser.error(f"--layers is {arguments.layers}, but must be at least 1")

    load = runpy.run_path(str(CHECKOUT / "examples" / "transformers_model.py"))["load"]
    try:
        model = load(arguments.folder, layers=arguments.layers)
        text = " ".join(arguments.text.read_text(encoding="utf-8").split())
        ids = AutoTokenizer.from_pretrained(arguments.folder)(text).input_ids[: arguments.tokens]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(ids) <= DECODE_STEPS:
        parser.error(f"there are {len(ids)} tokens, but more than {DECODE_STEPS} are needed")
    tokens = torch.tensor(ids)
    cpu, exact = logits_of(model, tokens), logits_of(in_float32(model), tokens)
    ours = logits_of(model.to(arguments.device), tokens)
    return 0 if report(ours, cpu, exact, arguments.device) else 1


if __name__ == "__main__":
    sys.exit(main())
