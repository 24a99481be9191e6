"""The fuzzer's saved layers, and its settings for the vLLM plugin."""

import json
from typing import Any

import numpy as np
from fuzz_tensors import parse, seed

from paddle_tune.errors import InputError
from paddle_tune.frontend.layers import state
from paddle_tune.vllm.settings import Settings
from paddle_tune.weights import formats

HIDDEN = 64


def read_vllm_settings(data: bytes) -> bool:
    try:
        given = json.loads(data)
    except (RecursionError, ValueError):  # vLLM parses the text.
        return False
    try:
        settings = Settings.of(given)
    except InputError:
        return False
    assert settings.input_format in (None, "16bit", "fp8")
    assert isinstance(settings.op_configs, str | None)
    assert isinstance(settings.round_small_groups, bool)
    assert isinstance(settings.fuse_mlps, bool)
    return True


def vllm_settings() -> list[bytes]:
    ours = {"input_format": "fp8", "op_configs": "configs.json", "round_small_groups": True}
    ours["fuse_mlps"] = False
    return [json.dumps({"paddle_tune": ours, "another_plugin": [1]}).encode()]


def read_state_dict(data: bytes) -> bool:
    """A layer that loads must save what loads again, and run. Paddle's share this code."""
    import torch

    from paddle_tune.torch import nn

    if not (described := parse(data)):
        return False
    fields, arrays = described
    if "settings" in fields:
        arrays["settings"] = np.frombuffer(json.dumps(fields["settings"]).encode(), np.uint8)
    is_moe = "down_weight" in arrays
    kind = nn.QuantizedMoE if is_moe else nn.QuantizedLinear
    try:
        layer = kind.from_state_dict(arrays)
        saved = layer.state_arrays()
    except (TypeError, ValueError):
        return False
    again = kind.from_state_dict(saved).state_arrays()
    assert all(again[name].tobytes() == it.tobytes() for name, it in saved.items())
    if (width := layer.hidden_size if is_moe else layer.in_features) <= 16 * HIDDEN:
        routing = [np.array([[0, 1]]), np.ones((1, 2), np.float32)] * is_moe
        try:
            layer(*map(torch.from_numpy, [np.ones((1, width), np.float32), *routing]))
        except ValueError:
            return False
    return True


def _described(layer: Any, version: int = state.VERSION) -> bytes:
    arrays = {name: layer._array(name, it) for name, it in layer.state_dict().items()}
    settings = state.decode(arrays.pop("settings"))
    shapes = {name: list(it.shape) for name, it in arrays.items()}
    if version < 3:
        settings.pop("input_format")
        for name in (it for it in shapes if it.endswith("weight")):
            *experts, strips, atoms, _, _ = shapes[name]
            shapes[name] = [*experts, 8 * strips, 16 * atoms]
    tensors = {
        name: " ".join([it.dtype.name, *map(str, shapes[name])]) for name, it in arrays.items()
    }
    values = {name: [8] for name in arrays if name.endswith(("offsets", "scales", "points"))}
    values |= {name: [0, 31] for name in arrays if name.endswith("columns")}
    stated = {"settings": settings} if version > 1 else {}
    return seed(tensors, {}, values | {"layout_version": [version]}, **stated)


def state_dicts() -> list[bytes]:
    from paddle_tune.torch import nn

    steps = {"pre_quant_scale": True, "hadamard_block_size": 16, "gathered_k": 32}
    seeds = [
        _described(nn.W4A8Linear(HIDDEN, 32, groupsize=32), 1),
        _described(nn.W4A8MoE(2, HIDDEN, 32, groupsize=32, zero_points=True), 2),
        _described(nn.W4A8Linear(HIDDEN, 32, static_x_scale=True, padded_n=48, **steps)),
        _described(
            nn.QuantizedMoE(2, HIDDEN, 32, down_format=("int8", "16bit", -1, False), **steps)
        ),
    ]
    for it in {it.packing: it for it in formats()}.values():
        names = "weight_format", "input_format", "groupsize", "zero_points"
        format = {name: getattr(it, name) for name in names}
        layers = nn.QuantizedLinear(HIDDEN, 32, **format), nn.QuantizedMoE(2, HIDDEN, 32, **format)
        seeds += map(_described, layers)
    return seeds
