"""A class for each way in which a quantised matrix is stored."""

from paddle_tune.checkpoint.layouts import ernie, floats, int4
from paddle_tune.checkpoint.layouts.matrix import Matrix
from paddle_tune.checkpoint.scheme import Layout

__all__ = ["LAYOUTS", "Matrix"]

LAYOUTS: dict[Layout, type[Matrix]] = {
    "compressed_tensors": int4.CompressedTensors,
    "awq": int4.Awq,
    "gptq": int4.Gptq,
    "gptq_v2": int4.Gptq,
    "modelopt": int4.ModelOpt,
    "deepseek_w4afp8": int4.DeepSeekW4AFP8,
    "ernie_plain": ernie.Plain,
    "ernie_w4afp8": ernie.PermutedW4AFP8,
    "ernie_w4a8": ernie.PermutedW4A8,
    "mxfp4": floats.Mxfp4,
    "fp8_block": floats.Fp8Block,
}
