"""Times reading and packing random checkpoints, and measures the memory beyond the result.

    python tools/benchmarks/time_checkpoint.py [--gigabytes 1] [LAYOUT...]

Each layout is read in a process of its own, from the page cache, as layers of 8192 x 8192.
"experts" has MoE layers of that size, each with 16 experts of 3 x 2048 x 704.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from paddle_tune.checkpoint import Checkpoint, PlainWeights, plain_experts, plain_linear
from paddle_tune.frontend.layers import checkpoints
from paddle_tune.weights import QuantizedWeight

SIZE, GROUPS = 8192, 8192 // 128
LAYER_BYTES = SIZE * SIZE // 2
INT4 = {"num_bits": 4, "group_size": 128}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "config_groups": {"0": {"targets": ["Linear"], "weights": INT4}},
}
ZEROS = {"qzeros": ("i4", GROUPS, SIZE // 8), "scales": ("f2", GROUPS, SIZE)}
SCALE = {"weight_scale": ("f4", SIZE, GROUPS)}
ERNIE = {"moe_quant_type": "w4afp8", "moe_dynamic_quant": True}
ERNIE_WEIGHT = {"quant_weight": ("i1", SIZE // 2, SIZE)}

# The settings, and each tensor's dtype and shape.
LAYOUTS: dict[str, tuple[dict[str, Any], dict[str, tuple[Any, ...]]]] = {
    "packed": (COMPRESSED, SCALE | {"weight_packed": ("i4", SIZE, SIZE // 8)}),
    "unpacked": (COMPRESSED, SCALE | {"weight": ("i1", SIZE, SIZE)}),
    "awq": ({"quant_method": "awq"}, ZEROS | {"qweight": ("i4", SIZE, SIZE // 8)}),
    "gptq": ({"quant_method": "gptq", "sym": False}, ZEROS | {"qweight": ("i4", SIZE // 8, SIZE)}),
    "gptq_reordered": (
        {"quant_method": "gptq", "sym": False},
        ZEROS | {"qweight": ("i4", SIZE // 8, SIZE), "g_idx": ("i4", SIZE)},
    ),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"},
        SCALE | {"weight": ("u1", SIZE // 2, SIZE)},
    ),
    "ernie_plain": (ERNIE | {"is_permuted": False}, ERNIE_WEIGHT | SCALE),
    "ernie_permuted": (ERNIE, ERNIE_WEIGHT | {"weight_scale": ("f4", SIZE // 128, GROUPS, 128)}),
    "experts": (
        COMPRESSED,
        {
            f"experts.{expert}.{name}.{suffix}": (dtype, n, -(-k // unit))
            for expert in range(16)
            for name, n, k in (("w1", 704, 2048), ("w3", 704, 2048), ("w2", 2048, 704))
            for suffix, dtype, unit in (("weight_packed", "i4", 8), ("weight_scale", "f2", 128))
        },
    ),
}


def write(folder: Path, layout: str, layers: int) -> None:
    settings, shapes = LAYOUTS[layout]
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    rng = np.random.default_rng(0)
    arrays = {
        suffix: rng.integers(1, 8, shape, np.uint8).astype(dtype)
        for suffix, (dtype, *shape) in shapes.items()
    }
    if "g_idx" in arrays:
        arrays["g_idx"][:] = rng.permutation(SIZE) // 128
    for layer in range(layers):
        name = f"{layer}.mlp" if layout == "experts" else f"experts.{layer}.w1"
        tensors = {f"{name}.{suffix}": array for suffix, array in arrays.items()}
        save_file(tensors, folder / f"{layer}.safetensors")


def resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def packed(it: PlainWeights) -> QuantizedWeight:
    return checkpoints.packing(it, it.variant.input_format, False, None)()


def read(folder: Path) -> None:
    before, start, cpu_start = resident_bytes("VmRSS"), time.perf_counter(), time.process_time()
    checkpoint = Checkpoint(folder)
    if "0.mlp.experts.0.w1" in checkpoint.layers:
        stacks = (
            plain_experts(checkpoint, f"{it.stem}.mlp") for it in folder.glob("*.safetensors")
        )
        layers = [packed(weights) for it in stacks for weights in (it.gate_up, it.down)]
    else:
        layers = [packed(plain_linear(checkpoint, name)) for name in checkpoint.layers]
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    arrays = (array for it in layers for array in it.tensors.values())
    extra = resident_bytes("VmHWM") - before - sum(it.nbytes for it in arrays)
    stored = (folder / "0.safetensors").stat().st_size
    print(f"{seconds:5.2f} s ({cpu_seconds:.2f} s of CPU), {extra / stored:.2f} layers more memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", metavar="LAYOUT", help=", ".join(LAYOUTS))
    parser.add_argument("--gigabytes", type=float, default=1, help="of packed weights")
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.layouts) - set(LAYOUTS):
        parser.error(f"unknown layout {unknown.pop()}; they are {', '.join(LAYOUTS)}")
    if args.read:
        read(args.read)
        return
    for layout in args.layouts or LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), layout, max(round(args.gigabytes * 1e9 / LAYER_BYTES), 1))
            print(f"{layout:<15}", end="", flush=True)
            subprocess.run([sys.executable, __file__, "--read", folder], check=True)


if __name__ == "__main__":
    main()
