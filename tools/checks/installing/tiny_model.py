"""A tiny int4 Llama, run in the user's environment: python tiny_model.py FOLDER write|LIBRARY.

A library's run leaves FOLDER/LIBRARY.json: the copy of paddle_tune that ran, and how far the next
token's logprobs lie from those of float64.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

Array = NDArray[Any]
HIDDEN, HEAD, VOCABULARY, GROUPSIZE, EPSILON, THETA = 128, 64, 256, 64, 1e-6, 10000.0
PROMPT = [5, 9, 77, 200, 31]
BLOCK = "model.layers.0"
PROJECTIONS = [f"self_attn.{it}" for it in "qkvo"] + [f"mlp.{it}" for it in ("gate", "up", "down")]
NORMS = [f"{BLOCK}.input_layernorm", f"{BLOCK}.post_attention_layernorm", "model.norm"]
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "head_dim": HEAD,
    "num_attention_heads": HIDDEN // HEAD,
    "num_key_value_heads": HIDDEN // HEAD,
    "num_hidden_layers": 1,
    "vocab_size": VOCABULARY,
    "rms_norm_eps": EPSILON,
    "rope_theta": THETA,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": GROUPSIZE},
}


def write(folder: Path) -> None:
    rng, groups = np.random.default_rng(0), HIDDEN // GROUPSIZE
    tensors = {f"{name}.weight": np.ones(HIDDEN, np.float32) for name in NORMS}
    for name in "model.embed_tokens", "lm_head":
        tensors[f"{name}.weight"] = rng.normal(0, 0.1, (VOCABULARY, HIDDEN)).astype(np.float32)
    for name in (f"{BLOCK}.{it}_proj" for it in PROJECTIONS):
        words = rng.integers(2**32, size=(HIDDEN // 8, HIDDEN), dtype=np.uint32)
        tensors[f"{name}.qweight"] = words.view(np.int32)
        tensors[f"{name}.qzeros"] = np.full((groups, HIDDEN // 8), 0x77777777, np.int32)
        tensors[f"{name}.scales"] = rng.uniform(0.01, 0.03, (groups, HIDDEN)).astype(np.float16)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def in_float64(folder: Path) -> Array:
    tensors = load_file(folder / "model.safetensors")

    def linear(name: str, x: Array) -> Array:
        words, scales = (tensors[f"{BLOCK}.{name}_proj.{it}"] for it in ("qweight", "scales"))
        codes = (words[:, None] >> np.arange(0, 32, 4)[:, None] & 15).reshape(HIDDEN, HIDDEN)
        return x @ ((codes - 8) * scales.astype(np.float64).repeat(GROUPSIZE, 0))

    def normed(x: Array) -> Array:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON)

    def rotated(heads: Array) -> Array:
        angles = np.arange(len(PROMPT))[:, None, None] / THETA ** (np.arange(0, HEAD, 2) / HEAD)
        pairs = (heads[..., : HEAD // 2] + 1j * heads[..., HEAD // 2 :]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = tensors["model.embed_tokens.weight"][PROMPT].astype(np.float64)
    q, k, v = (linear(f"self_attn.{it}", normed(x)).reshape(len(x), -1, HEAD) for it in "qkv")
    scores = np.einsum("hd,thd->ht", rotated(q)[-1], rotated(k)) / np.sqrt(HEAD)
    attended = np.einsum("ht,thd->hd", np.exp(log_softmax(scores)), v)
    x = x[-1] + linear("self_attn.o", attended.ravel())
    gate, up = (linear(f"mlp.{it}", normed(x)) for it in ("gate", "up"))
    x = x + linear("mlp.down", gate / (1 + np.exp(-gate)) * up)
    return tensors["lm_head.weight"] @ normed(x)


def in_transformers(folder: Path) -> Array:
    import torch

    from paddle_tune.torch.nn import from_pretrained

    with torch.no_grad():
        return from_pretrained(folder)(torch.tensor([PROMPT])).logits[0, -1].float().numpy()


def in_paddleformers(folder: Path) -> Array:
    import paddle

    from paddle_tune.nn import from_pretrained

    output = from_pretrained(folder)(paddle.to_tensor([PROMPT]), return_dict=True)
    return output.logits[0, -1].numpy()


def in_vllm(folder: Path) -> Array:
    from vllm import LLM, SamplingParams

    engine = LLM(
        str(folder),
        quantization="paddle_tune",
        enforce_eager=True,
        skip_tokenizer_init=True,
        max_model_len=64,
        max_num_seqs=2,
        max_num_batched_tokens=64,
        max_logprobs=VOCABULARY,
        kv_cache_memory_bytes=2**26,
        kernel_config={"enable_jit_warmup": False},
    )
    sampling = SamplingParams(max_tokens=1, temperature=0, logprobs=VOCABULARY)
    (result,) = engine.generate({"prompt_token_ids": PROMPT}, sampling)
    return np.array([result.outputs[0].logprobs[0][token].logprob for token in range(VOCABULARY)])


def main() -> None:
    folder, library = Path(sys.argv[1]), sys.argv[2]
    if library == "write":
        write(folder)
        return
    runs = {"transformers": in_transformers, "paddleformers": in_paddleformers, "vllm": in_vllm}
    error = np.abs(log_softmax(runs[library](folder)) - log_softmax(in_float64(folder))).max()
    result = {"package": sys.modules["paddle_tune"].__file__, "error": float(error)}
    (folder / f"{library}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
