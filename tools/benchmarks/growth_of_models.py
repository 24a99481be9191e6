"""The jobs of growth.py that a model brings: its checkpoint, its weights and its MoE layers."""

import json
import math
import re
from collections.abc import Callable
from contextlib import redirect_stderr
from importlib import import_module
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from paddle_tune import _core
from paddle_tune.checkpoint import Checkpoint, read_experts, read_linear, shard_int4

Array = NDArray[Any]

LAYERS, EXPERTS, TOKENS, TOP_K = 8, 32, 1024, 4  # At size 1.
SIDE, GROUPSIZE = 256, 32
PROJECTIONS = "gate_proj", "up_proj", "down_proj"
DEEP, WIDE = "many-layers", "many-experts"


def write_checkpoint(folder: Path, layers: int, experts: int, side: int) -> None:
    """A Qwen3-MoE in AWQ, with a shard for each layer and a `dynamic` rule for each matrix."""
    rng, groups = np.random.default_rng(0), side // GROUPSIZE
    matrix = {
        "qweight": rng.integers(2**31, size=(side, side // 8), dtype=np.int32),
        "qzeros": rng.integers(2**31, size=(groups, side // 8), dtype=np.int32),
        "scales": rng.random((groups, side)).astype(np.float16),
    }
    modules = [f"mlp.experts.{expert}.{it}" for expert in range(experts) for it in PROJECTIONS]
    modules += [f"self_attn.{it}_proj" for it in "qkvo"]
    floats = {f"{it}_layernorm": (side,) for it in ("input", "post_attention")}
    floats |= {f"self_attn.{it}_norm": (side // 2,) for it in "qk"} | {"mlp.gate": (experts, side)}
    folder.mkdir()
    homes: dict[str, str] = {}
    for layer in range(layers):
        tensors = {
            f"model.layers.{layer}.{module}.{name}": tensor
            for module in modules
            for name, tensor in matrix.items()
        }
        shapes = {f"model.layers.{layer}.{name}": shape for name, shape in floats.items()}
        if layer == 0:
            shapes |= {"model.embed_tokens": (side, side), "model.norm": (side,)}
        tensors |= {f"{name}.weight": np.ones(shape, np.float16) for name, shape in shapes.items()}
        save_file(tensors, folder / f"{layer}.safetensors")
        homes |= dict.fromkeys(tensors, f"{layer}.safetensors")
    config: dict[str, Any] = {"num_hidden_layers": layers, "num_attention_heads": 2}
    config |= {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    config |= {"num_key_value_heads": 2, "head_dim": side // 2, "tie_word_embeddings": True}
    config |= {"num_experts": experts, "num_experts_per_tok": TOP_K}
    config |= dict.fromkeys(("hidden_size", "moe_intermediate_size", "vocab_size"), side)
    matrices = (it.removesuffix(".qweight") for it in homes if it.endswith(".qweight"))
    rules = {re.escape(it): {"group_size": GROUPSIZE} for it in matrices}
    config["quantization_config"] = {"quant_method": "awq", "dynamic": rules}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def write_checkpoints(folder: Path, size: int) -> None:
    """The deep one's matrices are tiny, so that the cost of finding them shows."""
    write_checkpoint(folder / DEEP, LAYERS * size, EXPERTS, 64)
    write_checkpoint(folder / WIDE, 1, 4 * EXPERTS * size, SIDE)


def read_layers(size: int) -> None:
    checkpoint = Checkpoint(DEEP)
    for layer in (f"model.layers.{number}" for number in range(LAYERS * size)):
        read_linear(checkpoint, [f"{layer}.self_attn.{it}_proj" for it in "qkv"])
        read_experts(checkpoint, f"{layer}.mlp", ep=8)


def import_transformers() -> None:
    """It takes longer than a small model's load, and would hide that."""
    import_module("paddle_tune.transformers.loading")
    import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")


def load_model(folder: str) -> None:
    from paddle_tune.torch.nn import from_pretrained

    with redirect_stderr(StringIO()):  # Its progress bar.
        from_pretrained(folder)


def call(op: str, **given: Any) -> list[Array]:
    schema = _core.OPS[op]
    return schema.apply([given.get(name) for name, *_ in schema.arguments], np.empty)


def repeated(dtype: Any, *shape: int) -> Array:
    """One random matrix for each expert, so that making it costs little beside the job."""
    values = np.random.default_rng(0).uniform(1, 8, shape[-2:]).astype(dtype)
    return np.broadcast_to(values, shape).copy()


def quantize(size: int) -> None:
    """Every way from a stack of experts to packed weights."""
    w = repeated(ml_dtypes.bfloat16, EXPERTS * size, SIDE, SIDE)
    call("quantize_fp8_blocks", w=w)
    for op in "quantize_int4", "quantize_int4_mse":
        weight, _ = call(op, w=w, scale_dtype="float16", groupsize=GROUPSIZE)
    shard_int4(weight, "k", 2, 1)
    exponents = repeated(np.uint8, len(w), SIDE, SIDE // 32) + 120
    codes = weight.view(np.uint8).reshape(len(w), SIDE, SIDE // 2)
    call("pack_mxfp4", codes=codes, exponents=exponents, round_small_groups=False)


def round_and_multiply(size: int) -> None:
    n, k = 8 * SIDE * size, 16 * SIDE
    weight, scale = repeated(np.int8, n // 16, 8, k), repeated(np.float16, k // 128, n)
    codes, tables, scale = call("round_int4", weight=weight.reshape(n // 2, k), scale=scale)
    x = repeated(ml_dtypes.float8_e4m3fn, 16, k)
    operands = {"x": x, "weight": codes, "tables": tables, "scale": scale}
    call("fp8int4_rounded_gemm", **operands, out_dtype="bfloat16", config="")


def moe(experts: int, tokens: int, side: int) -> None:
    """Its launches include swiglu_fp8's and the grouped GEMM's."""
    layer = {}
    for name, n in ("gate_up", 2 * side), ("down", side):
        layer[name] = repeated(np.int8, experts, n // 2, side)
        layer[f"{name}_scale"] = repeated(np.float16, experts, side // GROUPSIZE, n)
    call(
        "moe",
        x=repeated(ml_dtypes.bfloat16, tokens, 1, side)[:, 0],
        topk_ids=np.random.default_rng(0).integers(experts, size=(tokens, TOP_K)),
        topk_weights=np.ones((tokens, TOP_K), np.float32),
        groupsize=GROUPSIZE,
        alpha=1.0,
        limit=math.inf,
        up_offset=0.0,
        **layer,
    )


JOBS: dict[str, Callable[[int], object]] = {
    "read-layers": read_layers,
    "read-experts": lambda _: read_experts(WIDE, "model.layers.0.mlp", tp=2),
    "quantize": quantize,
    "rounded": round_and_multiply,
    "moe-tokens": lambda size: moe(EXPERTS, TOKENS * size, SIDE),
    # Tiny experts, so that a cost of tokens times experts would show.
    "moe-experts": lambda size: moe(3 * EXPERTS * size, 16 * TOKENS * size, 32),
}
# Each needs `import_transformers` first.
LOADS: dict[str, Callable[[int], object]] = {}
if find_spec("transformers"):
    LOADS = {"load-layers": lambda _: load_model(DEEP), "load-experts": lambda _: load_model(WIDE)}
