"""The fuzzer's calls of every op, with any shapes, routing and attributes."""

import math
from typing import Any

import numpy as np
from fuzz_tensors import MOST_ELEMENTS, Array, parse, seed

from paddle_tune import _core
from paddle_tune.checkpoint import shard_int4
from paddle_tune.errors import InputError

_DEFAULTS: dict[str, Any] = {"groupsize": -1, "out_dtype": "bfloat16", "expected_m": 2}
_DEFAULTS |= {"alpha": 1.0, "limit": math.inf, "up_offset": 0.0, "round_small_groups": False}
_DEFAULTS |= {"out_scale": 1.0, "fast_accum": False, "float16_bits": False}
_DEFAULTS |= {"transposed": False, "tf32": False}
# They may leave rows of the output unspecified.
_ROUTINGS = {"offsets", "counts", "m_indices", "masked_m", "routing"}
_FLOATS = [1.0, 0, -2.5, 0.25, 3]  # For the mutator to make huge, tiny and not finite.


def _outputs(op: _core.Op, arguments: list[Any], filling: int) -> list[Array]:
    def filled(out: Array) -> Array:
        out.reshape(-1).view(np.uint8).fill(filling)
        return out

    def allocate(shape: list[int], dtype: str) -> Array:
        if math.prod(shape) > 64 * MOST_ELEMENTS:
            raise MemoryError
        return filled(np.empty(shape, dtype))

    kinds = [kind for _, kind, _ in op.arguments]
    written = [filled(it) for it, kind in zip(arguments, kinds, strict=True) if kind == "written"]
    return op.apply(arguments, allocate) + [it.copy() for it in written]


def call_op(data: bytes) -> bool:
    """A sanitiser sees stray accesses. Outputs must not depend on what their memory held."""
    if not (described := parse(data)):
        return False
    fields, tensors = described
    if not (op := _core.OPS.get(str(fields.get("op")))):
        return False
    given = _DEFAULTS | fields | fields["sizes"] | tensors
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


def cut_weight(data: bytes) -> bool:
    """A shard of packed int4 must unpack to that part of the whole."""
    if not (described := parse(data)) or "weight" not in described.tensors:
        return False
    weight = described.tensors["weight"]
    split, parts, index = (described.fields.get(it) for it in ("split", "parts", "index"))
    if weight.dtype != np.int8:
        return False
    try:
        shard = shard_int4(weight, split, parts, index)  # type: ignore[arg-type]
    except InputError:
        return False
    if weight.ndim <= 3 and weight.size:
        whole, part = (_core.OPS["unpack_int4"].apply([it], np.empty)[0] for it in (weight, shard))
        size = part.shape[axis := -1 if split == "n" else -2]
        assert size * parts == whole.shape[axis]
        assert np.array_equal(part, whole.take(np.arange(size) + size * index, axis))
    return True


def cuts() -> list[bytes]:
    sizes = {"E": 2, "N": 64, "K": 96}
    return [
        seed({"weight": "int8 N/2 K"}, sizes, split="n", parts=2, index=1),
        seed({"weight": "int8 E N/2 K"}, sizes, split="k", parts=3, index=2),
    ]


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
            tensors = {"x": f"float8_e4m3fn {rows} K", "x_scale": f"float32 {rows}", **routing}
            tensors |= _experts(form, "weight", "N", "K", "E" if routing else "")
            op = f"fp8{'fp4' if form == 'mxfp4' else 'int4'}_{layout}"
            seeds.append(seed(tensors, sizes, values, op=op, expected_m=2))
    return seeds


def _rounded_calls() -> list[bytes]:
    sizes, weight = {"R": 3, "N": 32, "K": 160}, {"weight": "int8 N/2 K"}
    gemm = {"x": "float8_e4m3fn R K", "x_scale": "float32 R", "bias": "float16 N"}
    gemm |= {"tables": "uint8 K/128 N 8", "scale": "float32 N"}
    return [
        seed(weight | {"scale": "float32 K/128 N"}, sizes, {"scale": _FLOATS}, op="round_int4"),
        seed(weight | gemm, sizes, op="fp8int4_rounded_gemm"),
    ]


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


def _block_scaled_calls() -> list[bytes]:
    def tensors(rows: str, stack: str, **routing: str) -> dict[str, str]:
        lhs = {"lhs": f"float8_e4m3fn {rows} K", "lhs_scales": f"float32 {rows} K/128"}
        rhs = {"rhs": f"float8_e4m3fn {stack} N K", "rhs_scales": f"float32 {stack} N/128 K/128"}
        return lhs | rhs | {"out": f"bfloat16 {rows} N"} | routing

    sizes = {"E": 3, "R": 4, "N": 32, "K": 160}
    values = {"m_indices": [2, 2, 2, -1], "offsets": [1, 1, 4]}
    values |= {"masked_m": [4, 0, 1], "routing": [4, 0, 1]}
    strided = tensors("E R", "E", routing="int32 E") | {"lhs_scales": "float32 24"}
    strides = {"scales_shape": [3, 4, 2], "scales_strides": [8, 1, 4]}
    grouped = "fp8_grouped_gemm"
    return [
        seed(tensors("R", ""), sizes, op="fp8_gemm"),
        seed(tensors("R", "E", m_indices="int32 R"), sizes, values, op=f"{grouped}_contiguous"),
        seed(tensors("R", "E", offsets="int32 E"), sizes, values, op=f"{grouped}_offsets"),
        seed(tensors("E R", "E", masked_m="int32 E"), sizes, values, op=f"{grouped}_masked"),
        seed(strided, sizes, values, op="fp8_block_gemm", layout=2, expected_m=2, **strides),
    ]


def _plain_calls() -> list[bytes]:
    sizes, a = {"R": 3, "N": 16, "K": 48}, {"a": "bfloat16 R K"}
    return [
        seed(a | {"b": "bfloat16 K N", "bias": "bfloat16 N"}, sizes, op="matmul"),
        seed(a | {"b": "int8 N K", "scale": "float32 N"}, sizes, op="mixed_mm", transposed=True),
        seed({"x": "float16 N K", "index": "int64 R"}, sizes, {"index": [15, 0]}, op="gather_rows"),
    ]


def _quantizer_calls() -> list[bytes]:
    sizes, x, w = {"E": 2, "N": 16, "K": 96}, {"x": _FLOATS}, {"w": _FLOATS}
    mxfp4 = {"codes": "uint8 E N K/2", "exponents": "uint8 E N K/32"}
    narrow, wide = {"exponents": [120, 127, 113]}, {"exponents": [0, 254, 3]}
    int4 = [
        seed({"w": tensor}, sizes, w, op=op, scale_dtype=dtype, groupsize=groupsize)
        for op in ("quantize_int4", "quantize_int4_mse")
        for tensor, dtype, groupsize in [
            ("float32 E K N", "float32", -1),
            ("float32 K N", "float16", 64),
            ("bfloat16 K N", "bfloat16", 32),
        ]
    ]
    return [
        *int4,
        seed({"q": "int8 E K N"}, sizes, {"q": [-8, 7, 0]}, op="pack_int4"),
        seed({"weight": "int8 E N/2 K"}, sizes, op="unpack_int4"),
        seed(mxfp4, sizes, narrow, op="pack_mxfp4", round_small_groups=False),
        seed(mxfp4, sizes, wide, op="pack_mxfp4", round_small_groups=True),
        seed({"x": "bfloat16 E N K"}, sizes, op="swiglu_fp8", alpha=1.7, limit=7.0, up_offset=1.0),
        seed({"x": "float16 N K"}, sizes, x, op="swiglu_fp8", groupsize=128),
        seed({"x": "float32 N K"}, sizes, x, op="quantize_fp8", groupsize=128),
        seed({"w": "float32 E N K"}, sizes, w, op="quantize_fp8_blocks"),
    ]


def _packed(prefix: str, packing: _core.Packing, shape: tuple[int, ...]) -> dict[str, str]:
    parts = packing.parts(shape, packing.groupsizes[0], bool(packing.zero_point_groupsizes))
    return {
        prefix + name: " ".join([dtype, *map(str, sizes)]) for name, (sizes, dtype) in parts.items()
    }


def _packing_calls(packing: _core.Packing) -> list[bytes]:
    sizes = {"E": 3, "R": 4, "N": 64, "K": 96, "top": 2, "groupsize": packing.groupsizes[0]}
    values: dict[str, Any] = {"routing": [1, 1, 4], "topk_ids": [0, 2, -1, 2, 3], "w": _FLOATS}
    values |= {"scales": [0.25], "zero_points": [8, 0, 15]}
    values |= {f"{it}group_scales": [8, 112] for it in ("", "gate_up_", "down_")}
    settings: dict[str, Any] = {f"{it}packing": packing.name for it in ("", "gate_up_", "down_")}
    settings |= {f"{it}_groupsize": sizes["groupsize"] for it in ("gate_up", "down")}

    def call(op: str, tensors: dict[str, str], **more: Any) -> bytes:
        return seed(tensors, sizes, values, op=op, out_dtype="float16", **settings, **more)

    plain = {"elements": f"uint8 N K/{8 // packing.bits}", "scales": "float32 N K/groupsize"}
    plain |= {"zero_points": "uint8 N K/groupsize"} if packing.zero_point_groupsizes else {}
    seeds = [
        call("pack_weight", plain),
        call("quantize_weight", {"w": "float32 K N"}, method="mse"),
        call("round_weight", {"w": "float32 K N"}, method="mse"),
    ]
    if packing.packs_codes_apart:
        seeds += [call("pack_scales", plain), call("pack_codes", {"elements": plain["elements"]})]
    readers = ["dequantize_weight"] + ["unpack_weight"] * (not packing.lossy)
    seeds += [call(op, _packed("", packing, (96, 64))) for op in readers]
    for layout in packing.layouts:
        stack = () if layout == "dense" else (3,)
        rows = {"x": "float16 E R K" if layout == "masked" else "float16 R K"}
        rows |= {"routing": "int32 E"} if stack else {}
        bias = {"bias": "float32 E N" if stack else "float32 N"}
        gemm = _packed("", packing, (*stack, 96, 64)) | bias
        mlp = _packed("gate_up_", packing, (*stack, 96, 64)) | {"gate_up_bias": bias["bias"]}
        mlp |= _packed("down_", packing, (*stack, 32, 96))
        seeds.append(call("quantized_gemm", rows | gemm, layout=layout))
        seeds.append(call("quantized_mlp", rows | mlp, layout=layout, gate="gelu"))
        if layout == "offsets":
            tokens = {
                "x": "bfloat16 R K",
                "topk_ids": "int32 R top",
                "topk_weights": "float32 R top",
            }
            seeds.append(call("quantized_moe", tokens | mlp, gate="silu"))
    return seeds


def calls() -> list[bytes]:
    four_bit = _gemm_calls() + _rounded_calls() + _moe_calls()
    packed = [call for it in _core.PACKINGS.values() for call in _packing_calls(it)]
    return packed + four_bit + _block_scaled_calls() + _plain_calls() + _quantizer_calls()
