"""Every kind of layer, for any front end's `nn`."""

import numpy as np
import pytest
import reference

from paddle_tune.frontend.moe import Swiglu

HIDDEN = 64
KINDS = {
    "linear": {"groupsize": 32},
    "linear_zero_points": {"groupsize": 32, "zero_points": True, "scale_dtype": "bfloat16"},
    "linear_static": {
        "scale_dtype": "float32",
        "static_x_scale": True,
        "pre_quant_scale": True,
        "bias": False,
    },
    "linear_mxfp4": {"weight_format": "mxfp4", "hadamard_block_size": 16},
    "moe": {"groupsize": 32, "zero_points": True, "first_expert": 1},
    "moe_fp8": {"weight_format": "fp8_block"},
    "moe_mxfp4": {"weight_format": "mxfp4", "bias": True, "activation": Swiglu(1.702, 7, 1)},
    "moe_rotated": {"pre_quant_scale": True, "hadamard_block_size": 16},
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def empty(nn, kind):
    if kind.startswith("moe"):
        return nn.W4A8MoE(2, HIDDEN, 32, **KINDS[kind])
    return nn.W4A8Linear(HIDDEN, 32, **KINDS[kind])


def filled(nn, rng, kind):
    layer = empty(nn, kind)
    arrays = layer.state_arrays()
    for name, it in arrays.items():
        if name.endswith("table_offsets"):
            it[:] = 8 * rng.integers(6, 10, it.shape)
        elif it.dtype == np.int8:
            it[:] = reference.random_bytes(rng, it.shape, "int8")
        elif name not in ("layout_version", "settings"):
            it[:] = rng.uniform(0.02, 0.1, it.shape)
    return type(layer).from_state_dict(arrays)


def inputs_for(rng, kind, tokens=5):
    x = rng.standard_normal((tokens, HIDDEN), np.float32)
    routing = rng.integers(-1, 4, (tokens, 2)), rng.random((tokens, 2), np.float32)
    return x, *routing * kind.startswith("moe")
