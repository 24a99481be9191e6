"""Files that the quantisation tools wrote give the outputs that those tools' weights give."""

import numpy as np
import pytest
from checkpoint_files import dequantized
from command_line import ROOT
from reference import E4M3, poisoned, relative_error

from paddle_tune import _core
from paddle_tune.checkpoint import Checkpoint, read_linear

SAMPLES = ROOT.parent / "shared" / "checkpoints"
FOLDERS = ("awq", "ct-asymmetric", "ct-mxfp4", "ct-packed", "ct-unpacked", "gptq", "modelopt")
NAMES = [f"model.layers.0.self_attn.{role}_proj" for role in "kv"]

pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the samples are not here")


def in_float64(x, x_scale, layer):
    return (x.astype(np.float64) * x_scale[:, None]) @ dequantized(layer).T


def in_the_core(x, x_scale, layer):
    out = poisoned((len(x), layer.n), "float16")
    keywords = {"zero_points": layer.zero_points, "groupsize": layer.variant.groupsize}
    _core.fp8int4_gemm(x.copy(), layer.weight, layer.scale, out, x_scale=x_scale, **keywords)
    return out.astype(np.float64)


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize(
    ("split", "tp"), [("n", 1), ("n", 2), ("n", 12), ("k", 2), ("k", 3), ("k", 6), ("k", 18)]
)
def test_a_sample_whole_and_sharded(folder, split, tp):
    expected = np.load(SAMPLES / folder / "expected.npz")
    x_scale = np.abs(expected["x"]).max(axis=1) / np.float32(448)
    x = (expected["x"] / x_scale[:, None]).astype(E4M3)
    checkpoint = Checkpoint(SAMPLES / folder)
    layers = [read_linear(checkpoint, NAMES, tp=tp, rank=it, split=split) for it in range(tp)]
    k_share = 576 // tp if split == "k" else 0
    assert {layer.variant for layer in layers} == {checkpoint.variant(NAMES[0], k_share)}
    products = [(in_float64, 1e-6)] + [(in_the_core, 1e-3)] * (folder != "ct-mxfp4")
    for product, bound in products:
        if split == "k":
            parts = zip(np.split(x, tp, axis=1), layers, strict=True)
            outputs = np.split(sum(product(part, x_scale, it) for part, it in parts), 2, axis=1)
        else:
            halves = [np.split(product(x, x_scale, layer), 2, axis=1) for layer in layers]
            outputs = np.concatenate(halves, axis=2)
        for name, output in zip(NAMES, outputs, strict=True):
            assert relative_error(output, expected[name]) < bound
