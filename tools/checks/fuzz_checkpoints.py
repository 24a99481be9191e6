"""The fuzzer's checkpoints: their settings, their tensors, a shard's header and the index."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from fuzz_tensors import Array, parse, seed
from safetensors.numpy import save

from paddle_tune import _core
from paddle_tune.checkpoint import (
    Checkpoint,
    PlainWeights,
    Weights,
    plain_experts,
    plain_linear,
    read_experts,
    read_linear,
)
from paddle_tune.checkpoint.experts import read_share
from paddle_tune.checkpoint.quantization import SETTINGS_FILES
from paddle_tune.errors import InputError

FOLDER, MLP = Path("checkpoint"), "model.layers.0.mlp"
LAYER = f"{MLP}.experts.0.down_proj"
AWQ = {"quant_method": "awq", "group_size": 32}


def _write(config: Any, files: dict[str, bytes]) -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    for name, data in (files | {"config.json": json.dumps(config).encode()}).items():
        (FOLDER / name).write_bytes(data)


def _check_operands(it: Weights, expert: Any = ()) -> None:
    """What the reader gives, the ops must take."""
    weight, scale = it.weight[expert], it.scale[expert]
    x, out = np.ones((1, it.k), ml_dtypes.float8_e4m3fn), np.empty((1, it.n), ml_dtypes.bfloat16)
    if it.variant.format == "int4":
        zeros = None if it.zero_points is None else it.zero_points[expert]
        _core.fp8int4_gemm(x, weight, scale, out, zero_points=zeros, groupsize=it.variant.groupsize)
    elif it.variant.format == "fp8_block":
        _core.fp8_gemm(x, np.ones((1, scale.shape[1]), np.float32), weight, scale, out)
    else:  # The exponents' values are for pack_mxfp4 to judge.
        _core.OPS["pack_mxfp4"].apply([weight, np.full_like(scale, 127), False], np.empty)
    assert it.bias is None or it.bias[expert].shape == (it.n,)


def _check_plain(it: PlainWeights, expert: Any = ()) -> None:
    groupsize, form = it.variant.groupsize, it.variant.format
    assert it.n % 16 == it.k % 16 == 0
    assert it.elements[expert].shape == (it.n, it.k // 2 if "4" in form else it.k)
    rows = -(-it.n // 128) if form == "fp8_block" else it.n
    assert it.scales[expert].shape == (rows, -(-it.k // groupsize) if groupsize > 0 else 1)
    assert it.zero_points is None or it.zero_points.shape == it.scales.shape
    assert it.input_columns is None or it.input_columns[expert].shape == (it.k,)
    assert it.output_columns is None or it.output_columns.max() < it.n


def read_folder(ranks: Any = 2, ep: Any = 1) -> int:
    """Reads it in every way, and gives the number of those that were not refused."""
    try:
        checkpoint, count = Checkpoint(FOLDER), 0
    except InputError:
        return 0
    with suppress(InputError):
        checkpoint.variant(LAYER, 64)
        assert all(min(size) >= 0 for size in checkpoint.sizes().values())
    for tp, rank, split in (1, 0, "n"), (ranks, 1, "n"), (ranks, 1, "k"):
        with suppress(InputError):
            _check_plain(plain_linear(checkpoint, LAYER, tp=tp, rank=rank, split=split))
            count += 1
            _check_operands(read_linear(checkpoint, LAYER, tp=tp, rank=rank, split=split))
    for tp, rank in (1, 0), (ranks, 1):
        with suppress(InputError):
            plain = plain_experts(checkpoint, MLP, tp=tp, ep=ep, rank=rank)
            _check_plain(plain.gate_up, -1)
            _check_plain(plain.down, -1)
            stored = read_share(checkpoint, MLP, tp, ep, rank, as_stored=True)  # As for a GPU.
            for one, other in (stored.gate_up, plain.gate_up), (stored.down, plain.down):
                assert np.asarray(one.elements).tobytes() == other.elements.tobytes()
            count += 1
            experts = read_experts(checkpoint, MLP, tp=tp, ep=ep, rank=rank)
            for weights in experts.gate_up, experts.down:
                _check_operands(weights, -1)
    return count


def read_checkpoint(data: bytes) -> int:
    """Tensors whose names start with a dot belong to each projection of one expert."""
    if not (described := parse(data)):
        return 0
    tensors: dict[str, Array] = {}
    for name, array in described.tensors.items():
        owners = [f"0.{it}_proj" for it in ("gate", "up", "down")] if name[:1] == "." else [""]
        if name.isascii():  # The library writes only valid text.
            tensors |= {f"{MLP}.experts.{owner}{name}": array for owner in owners}
    config, ranks = described.fields.get("config"), map(described.fields.get, ("tp", "ep"))
    _write(config, {"model.safetensors": save(tensors)})
    if isinstance(config, dict):  # As the vLLM plugin reads a layer.
        with suppress(InputError):
            _check_plain(plain_linear(Checkpoint.from_config(config).holding(tensors), LAYER))
    return read_folder(*ranks)


def _compressed(**weights: Any) -> dict[str, Any]:
    group = {"targets": ["Linear", "re:.*proj"], "weights": {"num_bits": 4} | weights}
    return {"quant_method": "compressed-tensors", "ignore": ["a*"], "config_groups": {"g": group}}


def _layouts() -> list[tuple[dict[str, Any], dict[str, str]]]:
    """Each one's settings and tensors."""
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": False}
    modelopt = {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ", "group_size": 64}
    ernie = {"moe_quant_type": "w4afp8", "hadamard_block_size": 32, "moe_dynamic_quant": False}
    along_k = {".scales": "float16 K/64 N", ".qzeros": "int32 K/64 N/8", ".bias": "float16 N"}
    along_n = {".weight_scale": "bfloat16 N K/64"}
    packed = {".weight_packed": "int32 N K/8", ".weight_zero_point": "int32 N/8 K/64"}
    smoothed = {".input_scale": "float32", ".pre_quant_scale": "float16 K"}
    permuted = {".quant_weight": "int8 K/2 N", ".activation_scale": "float32 1"}
    stacks = {}
    for name, n in ("gate_up_proj", "N"), ("down_proj", "K"):
        groups = "N/64" if n == "K" else "K/32"
        stacks[f"{name}_blocks"] = f"uint8 E {n} {groups} 16"
        stacks |= {f"{name}_scales": f"uint8 E {n} {groups}", f"{name}_bias": f"bfloat16 E {n}"}
    return [
        (AWQ | {"group_size": 64}, {".qweight": "int32 K N/8"} | along_k),
        (gptq | {"dynamic": {"+:.*qkv": {"bits": 8}}}, {".qweight": "int32 K/8 N"} | along_k),
        (_compressed(group_size=64, symmetric=False), packed | along_n),
        (modelopt, {".weight": "uint8 N/2 K"} | along_n | smoothed),
        (
            {"quant_method": "w4afp8", "group_size": 128},
            {".weight": "int8 N K/2", ".weight_scale_inv": "float32 N K/128"},
        ),
        (ernie, permuted | {".weight_scale": "float32 N/128 K/128 128"}),
        (ernie | {"moe_quant_type": "w4a8"}, permuted | {".weight_scale": "float32 N"}),
        (ernie | {"is_permuted": False}, permuted | {".weight_scale": "float32 K/64 N"}),
        (
            _compressed(type="float", group_size=32),
            {".weight_packed": "uint8 N K/2", ".weight_scale": "uint8 N K/32"},
        ),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            {".weight": "float8_e4m3fn N K", ".weight_scale_inv": "float32 N/128 K/128"},
        ),
        ({"quant_method": "mxfp4"}, stacks),
        (gptq | {"desc_act": True}, {".qweight": "int32 K/8 N", ".g_idx": "int32 K"} | along_k),
        (
            _compressed(num_bits=8, group_size=128),
            {".weight_packed": "int32 N K/4", ".weight_scale": "float16 N K/128"},
        ),
        (
            {"quant_method": "modelopt", "quant_algo": "NVFP4", "exclude_modules": ["*.0.gate"]},
            {
                ".weight": "uint8 N K/2",
                ".weight_scale": "float8_e4m3fn N K/16",
                ".weight_scale_2": "float32",
            },
        ),
        ({"quant_method": "fp8"}, {".weight": "float8_e4m3fn N K", ".weight_scale": "float32 N 1"}),
        (
            {"quant_method": "fp8", "modules_to_not_convert": ["layers.1"]},
            {"gate_up_proj": "float8_e4m3fn E K N", "gate_up_proj_scale": "float32 E N"}
            | {"down_proj": "float8_e4m3fn E N/2 K", "down_proj_scale": "float32 E"},
        ),
        (
            {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "sym": False}
            | {"block_name_to_quantize": "model", "extra_config": {".*proj": {"group_size": 64}}},
            {".qweight": "int32 K N/8"} | along_k,
        ),
        (
            {"quant_method": "intel/auto-round", "backend": "auto_round", "group_size": 64}
            | {"sym": False},
            {".qweight": "int32 K/8 N"} | along_k,
        ),
        (
            gptq | {"bits": 8, "sym": True, "checkpoint_format": "gptq_v2"},
            {".qweight": "int32 K/4 N", ".scales": "float16 K/64 N", ".qzeros": "int32 K/64 N/4"},
        ),
        (
            {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
            | {"quantized_layers": {MLP: {"quant_algo": "MXFP4"}}},
            {".weight": "uint8 N K/2", ".weight_scale": "uint8 N K/32"},
        ),
        (
            {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
            {".weight": "float8_e4m3fn N K", ".weight_scale": "float32 N/128 1 K/128 1"},
        ),
        (
            _compressed(type="float", strategy="tensor_group", group_size=16),
            {".weight_packed": "uint8 N K/2", ".weight_scale": "float8_e4m3fn N K/16"}
            | {".weight_global_scale": "float32 1"},
        ),
        (
            {"quant_method": "fbgemm_fp8", "activation_scheme": "static"},
            {".weight": "float8_e4m3fn N K", ".weight_scale": "float32", ".input_scale": "float32"},
        ),
    ]


def checkpoints() -> list[bytes]:
    sizes = {"E": 2, "N": 128, "K": 128}
    model: dict[str, Any] = {"num_experts": 1, "swiglu_limit": 7}
    model["paddle_tune"] = {"family": "", "fused": {"down_proj": [1, 1]}}
    exponents = (".weight_scale", "gate_up_proj_scales", "down_proj_scales")
    values = {".g_idx": [0, 1]} | {name: [120, 121] for name in exponents}
    values[".qzeros"] = [0x80808080 - 2**32]  # The only zero point of 8 bits that is read.
    return [
        seed(tensors, sizes, values, config=model | {"quantization_config": settings}, tp=2, ep=1)
        for settings, tensors in _layouts()
    ]


_TENSORS = {
    f"{LAYER}.qweight": np.ones((32, 2), np.int32),
    f"{LAYER}.qzeros": np.ones((1, 2), np.int32),
    f"{LAYER}.scales": np.ones((1, 16), np.float16),
}
_SHARD = save(_TENSORS)
_HEADER_END = 8 + int.from_bytes(_SHARD[:8], "little")


def read_header(data: bytes) -> int:
    shard = len(data).to_bytes(8, "little") + data + _SHARD[_HEADER_END:]
    _write({"quantization_config": AWQ}, {"model.safetensors": shard})
    return read_folder()


def headers() -> list[bytes]:
    return [_SHARD[8:_HEADER_END]]


def read_settings(data: bytes) -> int:
    """As each of the files that may stand beside config.json, with or without its settings."""
    count = 0
    for name in SETTINGS_FILES:
        for config in {}, {"quantization_config": AWQ}:
            _write(config, {"model.safetensors": _SHARD, name: data})
            count += read_folder()
    return count


def settings_files() -> list[bytes]:
    modelopt = {"quantization": {"quant_algo": "W4A16_AWQ", "exclude_modules": ["lm_head"]}}
    return [json.dumps(it).encode() for it in (AWQ | {"format": "gemm"}, modelopt)]


def read_index(data: bytes) -> int:
    files = {"a.safetensors": _SHARD, "model.safetensors.index.json": data}
    _write({"quantization_config": AWQ}, files)
    return read_folder()


def indexes() -> list[bytes]:
    return [json.dumps({"weight_map": dict.fromkeys(_TENSORS, "a.safetensors")}).encode()]
