"""The fuzzer's calls of the ops for experts and MXFP4, with any shapes, routing and attributes."""

import math
from typing import Any

import numpy as np
from fuzz_tensors import MOST_ELEMENTS, Array, parse, seed

from paddle_tune import _core

_DEFAULTS: dict[str, Any] = {"groupsize": -1, "out_dtype": "bfloat16", "expected_m": 2}
_DEFAULTS |= {"alpha": 1.0, "limit": math.inf, "up_offset": 0.0, "round_small_groups": False}
_ROUTINGS = {"offsets", "counts"}  # They may leave rows of the output unspecified.


def _outputs(op: _core.Op, arguments: list[Any], filling: int) -> list[Array]:
    def allocate(shape: list[int], dtype: str) -> Array:
        if math.prod(shape) > 64 * MOST_ELEMENTS:
            raise MemoryError
        out = np.empty(shape, dtype)
        out.reshape(-1).view(np.uint8).fill(filling)
        return out

    return op.apply(arguments, allocate)


def call_op(data: bytes) -> bool:
    """A sanitiser sees stray accesses. Outputs must not depend on what their memory held."""
    if not (described := parse(data)):
        return False
    fields, tensors = described
    if not (op := _core.OPS.get(str(fields.get("op")))):
        return False
    given = _DEFAULTS | fields | dict(fields["sizes"]) | tensors
    arguments = [given.get(name) for name, *_ in op.arguments]
    if op.tuned:
        arguments[-1] = ""
    if not op.shortcut((np.ndarray,))(tuple(arguments)):  # The front ends refuse other types.
        return False
    try:
        first = _outputs(op, arguments, 0x55)
    except (MemoryError, TypeError, ValueError):
        return False
    for one, other in zip(first, _outputs(op, arguments, 0xFF), strict=True):
        if _ROUTINGS.isdisjoint(tensors):
            assert one.tobytes() == other.tobytes()
    return True


def _experts(form: str, name: str, n: str, k: str, stack: str = "E") -> dict[str, str]:
    """`name` is that of one of moe's two layers, or "weight"."""
    own = "" if name == "weight" else f"{name}_"
    if form == "fp8":
        scale = f"float32 {stack} {n}/128 {k}/128"
        return {name: f"float8_e4m3fn {stack} {n} {k}", f"{own}scale": scale}
    tensors = {name: f"int8 {stack} {n}/2 {k}", f"{own}bias": f"bfloat16 {stack} {n}"}
    if form == "mxfp4":
        offsets = f"uint8 {stack} {k}/64 {n} 2"
        return tensors | {f"{own}table_offsets": offsets, f"{own}scale": f"float32 {stack} {n}"}
    if form == "channel":
        return tensors | {f"{own}scale": f"float16 {stack} {n}"}
    grouped = f"float16 {stack} {k}/groupsize {n}"
    return tensors | {f"{own}scale": grouped, f"{own}zero_points": grouped}


def _gemm_calls() -> list[bytes]:
    layouts = {
        "gemm": ("R", {}),
        "grouped_gemm": ("R", {"offsets": "int64 4"}),
        "grouped_gemm_masked": ("E R", {"counts": "int32 E"}),
    }
    values = {"offsets": [0, 1, 1, 4], "counts": [4, 0, 1], "table_offsets": [0, 8, 112]}
    seeds = []
    for form in "channel", "groups", "mxfp4":
        sizes = {"E": 3, "R": 4, "N": 32, "K": 96} | ({"groupsize": 64} if form == "groups" else {})
        for layout, (rows, routing) in layouts.items():
            if routing or form == "mxfp4":
                tensors = {"x": f"float8_e4m3fn {rows} K", "x_scale": f"float32 {rows}", **routing}
                tensors |= _experts(form, "weight", "N", "K", "E" if routing else "")
                op = f"fp8{'fp4' if form == 'mxfp4' else 'int4'}_{layout}"
                seeds.append(seed(tensors, sizes, values, op=op, expected_m=2))
    return seeds


def _moe_calls() -> list[bytes]:
    tokens = {"x": "bfloat16 T H", "topk_ids": "int64 T top", "topk_weights": "float32 T top"}
    values = {"topk_ids": [0, 2, -1, 2, 3]}
    values |= {f"{name}_table_offsets": [0, 8] for name in ("gate_up", "down")}
    seeds = []
    for form in "channel", "groups", "mxfp4", "fp8":
        sizes = {"E": 3, "T": 3, "top": 2, "H": 96, "N": 64}
        sizes |= {"groupsize": 32} if form == "groups" else {}
        tensors = tokens | _experts(form, "gate_up", "N", "H") | _experts(form, "down", "H", "N/2")
        seeds.append(seed(tensors, sizes, values, op="moe", alpha=1.7, limit=7.0, up_offset=1.0))
    return seeds


def calls() -> list[bytes]:
    sizes, exponents = {"E": 2, "N": 16, "K": 96}, {"exponents": [120, 127, 113]}
    mxfp4 = {"codes": "uint8 E N K/2", "exponents": "uint8 E N K/32"}
    return [
        *_gemm_calls(),
        *_moe_calls(),
        seed(mxfp4, sizes, exponents, op="pack_mxfp4", round_small_groups=False),
        seed(mxfp4, sizes, {"exponents": [0, 254, 3]}, op="pack_mxfp4", round_small_groups=True),
        seed({"x": "bfloat16 E N K"}, sizes, op="swiglu_fp8", alpha=1.7, limit=7.0, up_offset=1.0),
        seed({"x": "float16 N K"}, sizes, {"x": [1.0, 0, -2.5]}, op="swiglu_fp8", groupsize=128),
        seed({"w": "float32 E N K"}, sizes, {"w": [1.0, 0, -2.5]}, op="quantize_fp8_blocks"),
    ]
