"""Generates text and measures perplexity with a 4-bit Llama, Qwen2, Qwen3 or Qwen3-MoE checkpoint.

    pip install 'tokenizers<1'
    python examples/run_checkpoint.py FOLDER --prompt "Once upon a time" --text book.txt

The quantised layers are ours. The rest is plain Paddle in float32, written to be read.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional
from tokenizers import Tokenizer

from paddle_tune.checkpoint import Checkpoint
from paddle_tune.nn import W4A8Linear, W4A8MoE

MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe")

Function = Callable[[Tensor], Tensor]
Convert = Callable[[paddle.nn.Linear], Function]
Cache = dict[str, tuple[Tensor, Tensor]]  # Each block's keys and values so far.


def floats(checkpoint: Checkpoint, name: str) -> Tensor:
    return paddle.to_tensor(checkpoint.tensors.array(name).astype(np.float32))


def load_linear(checkpoint: Checkpoint, *names: str, convert: Convert | None = None) -> Function:
    """Layers that share an input, fused along N. `convert` gets those that are not quantised."""
    if any(checkpoint.variant(name).format != "unquantized" for name in names):
        return W4A8Linear.from_checkpoint(checkpoint, list(names))
    weight = paddle.concat([floats(checkpoint, f"{name}.weight") for name in names]).T
    has_bias = f"{names[0]}.bias" in checkpoint.tensors
    zeros = paddle.nn.initializer.Constant()  # Random values take longer than loading does.
    linear = paddle.nn.Linear(*weight.shape, weight_attr=zeros, bias_attr=has_bias)
    linear.weight.set_value(weight.contiguous())
    if has_bias:
        linear.bias.set_value(paddle.concat([floats(checkpoint, f"{it}.bias") for it in names]))
    return convert(linear) if convert else linear


def load_norm(checkpoint: Checkpoint, name: str) -> Function:
    weight, epsilon = floats(checkpoint, f"{name}.weight"), checkpoint.config.values["rms_norm_eps"]
    return lambda x: x * ((x * x).mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def rotary_frequencies(config: dict[str, Any], head_dim: int) -> Tensor:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta", config.get("rope_theta", 10000.0))
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        band = rope["low_freq_factor"], rope["high_freq_factor"]
        frequencies *= np.interp(turns, band, (1 / rope["factor"], 1))
    elif kind != "default":
        raise ValueError(f"the rope_type is {kind!r}; this example knows default and llama3")
    return paddle.to_tensor(frequencies, "float32")


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, axis=-1)
    cos, sin = angles.cos(), angles.sin()
    return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention:
    def __init__(self, checkpoint: Checkpoint, name: str, convert: Convert | None) -> None:
        config, self.name = checkpoint.config.values, name
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.head_dim = config.get("head_dim") or config["hidden_size"] // self.heads
        self.frequencies = rotary_frequencies(config, self.head_dim)
        self.qkv = load_linear(checkpoint, *(f"{name}.{it}_proj" for it in "qkv"), convert=convert)
        self.out = load_linear(checkpoint, f"{name}.o_proj", convert=convert)
        self.norms = [
            load_norm(checkpoint, f"{name}.{it}_norm")
            for it in "qk"
            if config["model_type"].startswith("qwen3")
        ]

    def __call__(self, x: Tensor, cache: Cache) -> Tensor:
        tokens = len(x)
        heads = self.qkv(x).reshape([tokens, -1, self.head_dim]).transpose([1, 0, 2])
        q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads])
        if self.norms:
            q, k = self.norms[0](q), self.norms[1](k)
        past = cache[self.name][0].shape[1] if self.name in cache else 0
        angles = paddle.arange(past, past + tokens, dtype="float32").outer(self.frequencies)
        q, k = rotate(q, angles), rotate(k, angles)
        if past:
            k, v = (paddle.concat(it, axis=1) for it in zip(cache[self.name], (k, v), strict=True))
        cache[self.name] = k, v
        q = q.reshape([self.kv_heads, -1, tokens, self.head_dim]) / math.sqrt(self.head_dim)
        future = paddle.full([tokens, past + tokens], -math.inf).triu(past + 1)
        scores = paddle.matmul(q, k.unsqueeze(1), transpose_y=True) + future
        mixed = functional.softmax(scores) @ v.unsqueeze(1)
        return self.out(mixed.transpose([2, 0, 1, 3]).reshape([tokens, -1]))


def load_mlp(checkpoint: Checkpoint, name: str, convert: Convert | None) -> Function:
    gate_up = load_linear(checkpoint, f"{name}.gate_proj", f"{name}.up_proj", convert=convert)
    down = load_linear(checkpoint, f"{name}.down_proj", convert=convert)

    def mlp(x: Tensor) -> Tensor:
        gate, up = gate_up(x).chunk(2, axis=-1)
        return down(functional.silu(gate) * up)

    return mlp


def load_moe(checkpoint: Checkpoint, name: str) -> Function:
    config = checkpoint.config.values
    router = load_linear(checkpoint, f"{name}.gate")
    experts = W4A8MoE.from_checkpoint(checkpoint, name)

    def moe(x: Tensor) -> Tensor:
        weights, ids = functional.softmax(router(x)).topk(config["num_experts_per_tok"])
        if config.get("norm_topk_prob"):
            weights /= weights.sum(-1, keepdim=True)
        return experts(x.astype("bfloat16"), ids, weights).astype("float32")

    return moe


class Block:
    def __init__(self, checkpoint: Checkpoint, name: str, convert: Convert | None) -> None:
        self.attention_norm = load_norm(checkpoint, f"{name}.input_layernorm")
        self.attention = Attention(checkpoint, f"{name}.self_attn", convert)
        self.mlp_norm = load_norm(checkpoint, f"{name}.post_attention_layernorm")
        if f"{name}.mlp.gate" in checkpoint.layers:
            self.mlp = load_moe(checkpoint, f"{name}.mlp")
        else:
            self.mlp = load_mlp(checkpoint, f"{name}.mlp", convert)

    def __call__(self, x: Tensor, cache: Cache) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cache)
        return x + self.mlp(self.mlp_norm(x))


class Model:
    def __init__(self, folder: Path, convert: Convert | None = None) -> None:
        checkpoint = Checkpoint(folder)
        config = checkpoint.config.values
        if (kind := config.get("model_type")) not in MODEL_TYPES:
            raise ValueError(f"the model_type is {kind!r}; this example knows {MODEL_TYPES}")
        if config.get("use_sliding_window") or config.get("hidden_act", "silu") != "silu":
            raise ValueError("this example has no sliding window, and no activation but silu")
        self.end_tokens = np.ravel(config.get("eos_token_id")).tolist()
        self.embedding = floats(checkpoint, "model.embed_tokens.weight")
        self.blocks = [
            Block(checkpoint, f"model.layers.{index}", convert)
            for index in range(config["num_hidden_layers"])
        ]
        self.norm = load_norm(checkpoint, "model.norm")
        if config.get("tie_word_embeddings") and "lm_head" not in checkpoint.layers:
            self.head: Function = partial(paddle.matmul, y=self.embedding, transpose_y=True)
        else:
            self.head = load_linear(checkpoint, "lm_head")

    @paddle.no_grad()
    def logits(self, tokens: list[int], cache: Cache) -> Tensor:
        x = functional.embedding(paddle.to_tensor(tokens), self.embedding)
        for block in self.blocks:
            x = block(x, cache)
        return self.head(self.norm(x))

    def generate(self, prompt: list[int], count: int) -> list[int]:
        """The likeliest token each time."""
        made: list[int] = []
        cache: Cache = {}
        while len(made) < count and not (made and made[-1] in self.end_tokens):
            made.append(int(self.logits(made[-1:] or prompt, cache)[-1].argmax()))
        return made

    def perplexity(self, tokens: list[int], window: int) -> float:
        """Of every token but the first. Each window starts with no context."""
        loss = 0.0
        for start in range(0, len(tokens) - 1, window):
            run = tokens[start : start + window + 1]
            logits, targets = self.logits(run[:-1], {}), paddle.to_tensor(run[1:])
            loss += float(functional.cross_entropy(logits, targets, reduction="sum"))
        return math.exp(loss / (len(tokens) - 1))


def load_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    tokenizer.no_truncation()  # Calibration can leave its sequence length in the file.
    tokenizer.no_padding()
    return tokenizer


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def run(options: argparse.Namespace) -> None:
    if not options.folder.is_dir():
        raise ValueError(f"{options.folder} is no folder; download the model, and give its folder")
    tokenizer = load_tokenizer(options.folder)
    if not (prompt := tokenizer.encode(options.prompt).ids):
        raise ValueError("the prompt is empty")
    text = tokenizer.encode(options.text.read_text("utf-8")).ids if options.text else []
    if options.text and len(text) < 2:
        raise ValueError(f"{options.text} must hold at least two tokens")
    quantize = partial(W4A8Linear.from_linear, groupsize=options.groupsize, method="mse")
    model = Model(options.folder, None if options.groupsize is None else quantize)
    print(tokenizer.decode(prompt + model.generate(prompt, options.new_tokens)))
    if text := text[: options.tokens + 1]:
        print(f"perplexity {model.perplexity(text, options.window):.2f} on {len(text) - 1} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", type=Path, help="holds config.json, tokenizer.json and safetensors files")
    add("--prompt", default="The capital of France is")
    add("--new-tokens", type=positive, default=24, help="the most to generate")
    add("--text", type=Path, help="a UTF-8 file whose perplexity to measure")
    add("--tokens", type=positive, default=2048, help="how many of the text's tokens to score")
    add("--window", type=positive, default=512, help="the tokens in one forward pass")
    add("--groupsize", type=int, help="quantise the blocks' 16-bit linear layers with this")
    try:
        run(parser.parse_args())
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
