"""Checks that a quantised checkpoint gives the same logits on the GPU as on the CPU.

The yardstick is the error of rounding: how far from a float32 model with the same quantised weights
the CPU's logits lie, or if further those of torch's own layers in the model's dtype. Those round
each weight, as our GPU kernels do and the CPU's do not. All keep our MoE layers, which tightens
the check. It then generates text eagerly and under torch.compile. Needs torch and transformers.
"""

import argparse
import sys
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer, CompileConfig

from paddle_tune.torch.nn import from_pretrained
from paddle_tune.transformers.quantizing import dequantized

CHECKOUT = Path(__file__).resolve().parents[2]
DECODE_STEPS = 32
# Once two runs round one activation differently, their errors become independent, and add in
# squares. Each run must still be as close to float32 as the other.
MOST_BETWEEN, MOST_FROM_FLOAT32 = 1.5, 1.25


def first_layers(folder: str, count: int | None) -> object:
    config = AutoConfig.from_pretrained(folder)
    text = config.get_text_config()
    text.num_hidden_layers = min(count or text.num_hidden_layers, text.num_hidden_layers)
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[:count]
    return config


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


def report(
    ours: torch.Tensor, cpu: torch.Tensor, rounded: torch.Tensor, exact: torch.Tensor, device: str
) -> bool:
    agree = True
    for part, rows in ("prefill", slice(-DECODE_STEPS)), ("decode", slice(-DECODE_STEPS, None)):
        of_cpu, of_torch = (distance(it[rows], exact[rows]) for it in (cpu, rounded))
        yardstick = max(of_cpu, of_torch)
        between, own = distance(ours[rows], cpu[rows]), distance(ours[rows], exact[rows])
        same = (ours[rows].argmax(1) == cpu[rows].argmax(1)).float().mean()
        print(
            f"{part}: {device} to cpu {between:.4f}, {device} to float32 {own:.4f}, "
            f"cpu to float32 {of_cpu:.4f}, torch's layers to float32 {of_torch:.4f}; "
            f"same top token {same:.0%} of {len(ours[rows])}"
        )
        agree &= between <= MOST_BETWEEN * yardstick and own <= MOST_FROM_FLOAT32 * yardstick
    print("within the error of rounding" if agree else "FAILED: the logits differ")
    return agree


def generates_rightly(
    model: torch.nn.Module, exact: torch.nn.Module, prompt: torch.Tensor, tokenizer: object
) -> bool:
    """Each step's logits are compared with the float32 model's for the same tokens."""
    compilation = CompileConfig(fullgraph=True)
    compilation._compile_all_devices = True
    compiled = {"cache_implementation": "static", "compile_config": compilation}
    options = {"max_new_tokens": DECODE_STEPS, "min_new_tokens": DECODE_STEPS, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    errors = []
    for label, own in ("eager", {}), ("compiled", compiled):
        for _ in range(3):  # The first two compile and capture.
            start = time.perf_counter()
            result = model.generate(prompt[None].to(model.device), **options, **own)
            tokens, seconds = result.sequences[0].cpu(), time.perf_counter() - start
        logits = torch.cat(result.logits).float().cpu()
        expected = exact(tokens[None, :-1]).logits[0, -DECODE_STEPS:]
        errors.append(distance(*(it - it.mean(dim=1, keepdim=True) for it in (logits, expected))))
        print(
            f"{label}: {1000 * seconds / DECODE_STEPS:.2f} ms a token, error {errors[-1]:.4f}: "
            f"{tokenizer.decode(tokens)!r}"
        )
    if not (agree := errors[1] <= 2 * errors[0]):  # They may have chosen different tokens.
        print("FAILED: the compiled model's logits differ")
    return agree


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a quantised checkpoint, with its tokenizer")
    parser.add_argument("--layers", type=int, help="keep only the first so many")
    parser.add_argument("--text", type=Path, default=CHECKOUT / "LICENSE", help="a file to read")
    parser.add_argument("--tokens", type=int, default=288)
    parser.add_argument("--input-format", choices=("16bit", "fp8"))
    parser.add_argument("--prompt", help="also generate from it, eagerly and compiled")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args(words)
    if arguments.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu tries the rest")
    if arguments.layers is not None and arguments.layers < 1:
        parser.error(f"--layers is {arguments.layers}, but must be at least 1")

    try:
        layers = {"config": first_layers(arguments.folder, arguments.layers)}
        model = from_pretrained(arguments.folder, input_format=arguments.input_format, **layers)
        text = " ".join(arguments.text.read_text(encoding="utf-8").split())
        tokenizer = AutoTokenizer.from_pretrained(arguments.folder)
        ids = tokenizer(text).input_ids[: arguments.tokens]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(ids) <= DECODE_STEPS:
        parser.error(f"there are {len(ids)} tokens, but more than {DECODE_STEPS} are needed")
    tokens, exact = torch.tensor(ids), dequantized(model)
    cpu, rounded = (logits_of(it, tokens) for it in (model, dequantized(model, in_float32=False)))
    options = {"input_format": arguments.input_format, "device_map": arguments.device}
    model = from_pretrained(arguments.folder, **options, **layers)
    agree = report(
        logits_of(model, tokens), cpu, rounded, logits_of(exact, tokens), arguments.device
    )
    if arguments.prompt:
        prompt = torch.tensor(tokenizer(arguments.prompt).input_ids)
        agree &= generates_rightly(model, exact, prompt, tokenizer)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
