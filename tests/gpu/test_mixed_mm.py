"""Every mixed_mm config on the GPU."""

import pytest
from gpu_tensors import Output, captured, needs_hopper, stream, torch, usable_configs
from reference import ERROR_BOUND

from paddle_tune import _core

pytestmark = needs_hopper
LAUNCHES = ["", "resident=2", "cluster_n=2", "split_k=3", "split_k=8 resident=2"]
DTYPES = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
LAYOUTS = pytest.mark.parametrize("transposed", [False, True])
WEIGHTS = pytest.mark.parametrize("weights", ["int8", "uint8"])


class Gemm:
    def __init__(self, m, n, k, dtype, weights, transposed, scale=None, a=None):
        torch.manual_seed(m + n + k)
        a = torch.randn(m, k, device="cuda") if a is None else a
        self.a, self.dtype = a.to(getattr(torch, dtype)), dtype
        b = torch.randint(256, (k, n), dtype=torch.uint8, device="cuda")
        self.b = (b.T.contiguous().T if transposed else b).view(getattr(torch, weights))
        self.expected, self.scale = self.a.double() @ self.b.double(), None
        if scale:
            self.scale = (1e-3 + 1e-3 * torch.rand(n, device="cuda")).to(getattr(torch, scale))
            self.expected *= self.scale
        self.out = Output((m, n), dtype)
        self.cell = _core.mixed_mm_op(dtype, transposed), n, k

    def run(self, config=None):
        out = self.out.poisoned()
        _core.mixed_mm(self.a, self.b, out, scale=self.scale, config=config, stream=stream())
        return out

    def configs(self, launches=LAUNCHES):
        tiles = {"tile_n": [128, 256], "tile_m": [8, 16, 32, 64, 128, 192, 256]}
        configs = usable_configs(
            *self.cell, "wgmma", launches, **tiles, groups_n=[2], groups_k=[1, 2]
        )
        assert len(configs) >= 10
        return [None, *configs]

    def wrong(self, launches=LAUNCHES):
        errors = {}
        for config in self.configs(launches):
            self.run(config)
            errors[config] = self.out.error(self.expected)
        return {each: e for each, e in errors.items() if not e <= ERROR_BOUND[self.dtype]}


@DTYPES
@LAYOUTS
@pytest.mark.parametrize(("weights", "scale"), [("int8", "float32"), ("uint8", None)])
def test_every_config_on_a_ragged_shape(dtype, transposed, weights, scale):
    assert Gemm(259, 272, 1104, dtype, weights, transposed, scale).wrong() == {}


@DTYPES
@LAYOUTS
@WEIGHTS
def test_every_weight_arrives_unrounded(dtype, transposed, weights):
    gemm = Gemm(272, 144, 272, dtype, weights, transposed, a=torch.eye(272, device="cuda"))
    assert len(gemm.b.unique()) == 256
    for config in gemm.configs([""]):
        assert torch.equal(gemm.run(config).double(), gemm.expected), config


@LAYOUTS
@pytest.mark.parametrize(("m", "n", "k"), [(1, 16, 16), (7, 32, 192), (2309, 4112, 448)])
def test_shards_and_more_tiles_than_processors(m, n, k, transposed):
    gemm = Gemm(m, n, k, "bfloat16", "int8", transposed, "bfloat16")
    assert gemm.wrong(["", "cluster_n=2"]) == {}


@DTYPES
def test_long_sums_of_positive_values(dtype):
    a = torch.rand(16, 28672, device="cuda")
    assert Gemm(16, 256, 28672, dtype, "uint8", True, "float16", a).wrong([""]) == {}


def test_a_graph_gives_the_same_bits_as_an_eager_call():
    gemm = Gemm(3, 256, 8192, "bfloat16", "int8", False, "float16")
    captured(gemm.run).replay()
    replayed = gemm.out.tensor.clone()
    assert gemm.out.error(gemm.expected) <= ERROR_BOUND["bfloat16"]
    assert torch.equal(replayed, gemm.run())
