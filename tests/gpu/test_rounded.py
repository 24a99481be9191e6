"""Every config of the GEMM on rounded int4 weights, on the GPU."""

import numpy as np
import pytest
import reference
from expert_calls import on_host
from gpu_tensors import FOUR_BIT_LAUNCHES, Output, four_bit_configs, gpu, needs_hopper, stream

from paddle_tune import _core

pytestmark = needs_hopper
OP = _core.fp8int4_rounded_op()
BOUND = reference.FAST_BOUND


class Gemm:
    def __init__(self, rng, m, n, k, dtype="bfloat16", x=None):
        x = reference.random_e4m3(rng, (m, k)) if x is None else x.astype(reference.E4M3)
        q, scale = reference.random_int4(rng, k, n), reference.random_group_scales(rng, k, n)
        bias = rng.normal(size=n).astype(reference.DTYPES[dtype])
        x_scale = rng.uniform(0.5, 2, m).astype(np.float32)
        product = x.astype(np.float64) @ reference.round_int4(q, scale)
        self.expected = gpu(product * x_scale[:, None] + bias.astype(np.float64))
        self.inputs = [gpu(it) for it in (x, *on_host("round_int4", reference.pack_int4(q), scale))]
        self.options = {"bias": gpu(bias), "x_scale": gpu(x_scale)}
        self.out, self.n, self.k = Output((m, n), dtype), n, k

    def every_config(self, launches=FOUR_BIT_LAUNCHES):
        return [None, *four_bit_configs(OP, self.n, self.k, tuple(launches))]

    def wrong(self, configs):
        errors = {}
        for config in configs:
            _core.fp8int4_rounded_gemm(
                *self.inputs, self.out.poisoned(), **self.options, config=config, stream=stream()
            )
            errors[config] = self.out.error(self.expected)
        return {config: error for config, error in errors.items() if not error <= BOUND}


def test_every_config_on_a_ragged_shape(rng):
    gemm = Gemm(rng, 259, 272, 2736, "float16")
    assert gemm.wrong(gemm.every_config()) == {}


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 16, 16), (7, 32, 192), (33, 2112, 576), (2309, 4112, 448)]
)
def test_every_tile_on_shards_and_on_more_tiles_than_processors(rng, m, n, k):
    gemm = Gemm(rng, m, n, k)
    assert gemm.wrong(gemm.every_config(["", "cluster_n=2 cluster_m=2"])) == {}


def test_every_barrier_in_few_blocks(rng):
    """Small enough for racecheck, and deep enough to go round the ring of stages."""
    gemm = Gemm(rng, 9, 48, 2320)
    launches = ["", "split_k=2 cluster_n=2", "split_k=2 resident=2"]
    assert gemm.wrong(gemm.every_config(launches)) == {}


@pytest.mark.parametrize("m", [1, 9, 12, 17, 32, 97, 128, 449, 512, 1025, 2048])
def test_candidates_at_both_ends_of_their_bucket(rng, m):
    gemm = Gemm(rng, m, 1040, 2064)
    assert gemm.wrong(dict(_core.candidates(OP, m, gemm.n, gemm.k, 0))) == {}


@pytest.mark.parametrize("has_one_sign", [False, True])
def test_long_sums_keep_the_bound_of_fast_accumulation(rng, has_one_sign):
    x = rng.normal(size=(32, 28672))
    gemm = Gemm(rng, 32, 64, 28672, x=np.abs(x) if has_one_sign else x)
    assert gemm.wrong(gemm.every_config([""])) == {}


def test_every_weight_is_decoded_exactly(rng):
    """With tables of both signs that reach from 448 through the subnormals to zero."""
    n, k = 144, 656
    q, scale = reference.random_int4(rng, k, n), reference.random_group_scales(rng, k, n)
    scale = np.ldexp(scale, -rng.integers(0, 20, scale.shape))
    scale[1, :8], scale[2, :8], scale[:, 8], q[:, 9], q[:, 10] = 0.0, -0.0, 0.0, 0, -8
    codes, tables, _ = on_host("round_int4", reference.pack_int4(q), scale)
    w = codes, tables, np.ones(n, np.float32)
    inputs = [gpu(it) for it in (np.eye(k).astype(reference.E4M3), *w)]
    out, expected = Output((k, n)), gpu(reference.unpack_rounded(*w))
    for config in four_bit_configs(OP, n, k, ("",)):
        _core.fp8int4_rounded_gemm(*inputs, out.poisoned(), config=config, stream=stream())
        assert out.error(expected) == 0, config
