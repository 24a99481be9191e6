"""Every fp8 x int4 config on the GPU, and the inputs that break such kernels."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import reference
from gpu_tensors import (
    FOUR_BIT_LAUNCHES,
    Output,
    captured,
    four_bit_configs,
    gpu,
    needs_hopper,
    random_fp8,
    stream,
    torch,
)

from paddle_tune import _core

VARIANTS = [(-1, False), *((g, zeros) for g in (32, 64, 128) for zeros in (False, True))]


def every_config(op, n, k, launches=FOUR_BIT_LAUNCHES):
    return four_bit_configs(op, n, k, tuple(launches))


class Gemm:
    def __init__(
        self, rng, m, n, k, groupsize=-1, zeros=False, dtype="float16", x=None, q=None, scales=None
    ):
        scales = reference.DTYPES[scales or rng.choice(list(reference.DTYPES))]
        shape = (reference.blocks(k, groupsize), n) if groupsize > 0 else (n,)
        x = reference.random_e4m3(rng, (m, k)) if x is None else x.astype(reference.E4M3)
        q = reference.random_int4(rng, k, n) if q is None else q
        scale = rng.uniform(0.01, 0.03, shape).astype(scales)
        arrays = {
            "zero_points": rng.normal(0, 0.05, shape).astype(scale.dtype) if zeros else None,
            "bias": rng.normal(size=n).astype(reference.DTYPES[dtype]),
            "x_scale": rng.uniform(0.5, 2, m).astype(np.float32),
        }
        scalars = {"groupsize": groupsize, "out_scale": 0.75}
        self.expected = gpu(reference.fp8int4_gemm(x, q, scale, **arrays, **scalars))
        self.x, self.weight, self.scale = gpu(x), gpu(reference.pack_int4(q)), gpu(scale)
        self.options = {name: gpu(array) for name, array in arrays.items()} | scalars
        self.out = Output((m, n), dtype)
        self.cell = _core.fp8int4_op(groupsize, zeros), n, k
        self.bound = reference.ERROR_BOUND[dtype]

    def run(self, out=None, **options):
        out = self.out.poisoned() if out is None else out
        _core.fp8int4_gemm(
            self.x, self.weight, self.scale, out, stream=stream(), **self.options, **options
        )
        return out

    def wrong(self, configs, **options):
        errors = {}
        for config in configs:
            self.run(config=config, **options)
            errors[config] = self.out.error(self.expected)
        return {config: error for config, error in errors.items() if not error <= self.bound}


@pytest.mark.parametrize(("groupsize", "zeros"), VARIANTS)
def test_every_config_on_a_ragged_shape(rng, groupsize, zeros):
    gemm = Gemm(rng, 259, 272, 2736, groupsize, zeros)
    assert gemm.wrong(every_config(*gemm.cell)) == {}


@pytest.mark.parametrize(("groupsize", "zeros"), [(-1, False), (128, True), (64, False)])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 16, 16), (7, 32, 192), (33, 2112, 576), (2309, 4112, 448)]
)
def test_every_tile_on_shards_and_on_more_tiles_than_processors(rng, m, n, k, groupsize, zeros):
    gemm = Gemm(rng, m, n, k, groupsize, zeros, "bfloat16")
    assert gemm.wrong(every_config(*gemm.cell, ["", "cluster_n=2 cluster_m=2"])) == {}


@pytest.mark.parametrize("scales", reference.DTYPES)
@pytest.mark.parametrize("groupsize", [32, 128])
def test_zero_points_of_each_dtype_on_the_largest_activations(rng, groupsize, scales):
    x = rng.choice([416.0, 448.0], (70, 4368))
    gemm = Gemm(rng, 70, 144, 4368, groupsize, True, "bfloat16", x, scales=scales)
    assert gemm.wrong(every_config(*gemm.cell, ["", "split_k=3"])) == {}


@pytest.mark.parametrize(("groupsize", "zeros"), VARIANTS)
def test_every_barrier_in_few_blocks(rng, groupsize, zeros):
    """Small enough for racecheck, and deep enough to go round the ring of stages."""
    gemm = Gemm(rng, 9, 48, 2320, groupsize, zeros)
    launches = ["", "split_k=2 cluster_n=2", "split_k=2 resident=2"]
    assert gemm.wrong(every_config(*gemm.cell, launches)) == {}


@pytest.mark.parametrize("ends", [(9, 12), (17, 32), (97, 128), (449, 512)])
def test_candidates_at_both_ends_of_their_bucket(rng, ends):
    for m in ends:
        gemm = Gemm(rng, m, 1040, 2064)
        op, n, k = gemm.cell
        assert gemm.wrong(config for config, _ in _core.candidates(op, m, n, k, 0)) == {}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("groupsize", "zeros"), [(-1, False), (128, True)])
@pytest.mark.parametrize("least_weight", [-8, 0])
@pytest.mark.parametrize("spread", ["normal", "uniform"])
def test_long_sums_of_positive_activations(rng, dtype, groupsize, zeros, least_weight, spread):
    m, n, k = 32, 64, 28672
    x = np.abs(getattr(rng, spread)(size=(m, k)))
    q = rng.integers(least_weight, 8, (k, n), np.int8)
    gemm = Gemm(rng, m, n, k, groupsize, zeros, dtype, x, q)
    assert gemm.wrong(every_config(*gemm.cell, [""])) == {}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("groupsize", [-1, 128])
@pytest.mark.parametrize("ratio", [120, 2000])
@pytest.mark.parametrize("outliers", [(0, 1, 2), (700, 1900, 3300)])
def test_outlier_channels_of_x(rng, dtype, groupsize, ratio, outliers):
    x = rng.normal(size=(259, 5120))
    x[:, outliers] *= ratio
    x *= 448 / np.abs(x).max(axis=1, keepdims=True)
    gemm = Gemm(rng, 259, 288, 5120, groupsize, False, dtype, x)
    assert gemm.wrong(every_config(*gemm.cell, [""])) == {}


def test_fast_accumulation_keeps_its_own_bound(rng):
    gemm = Gemm(rng, 32, 64, 28672, dtype="bfloat16")
    gemm.bound = 1e-2
    assert gemm.wrong(every_config(*gemm.cell, [""]), fast_accum=True) == {}


def test_every_weight_is_decoded_exactly(rng):
    q = reference.random_int4(rng, 256, 128)
    q[:, 5], q[:, 6] = -8, 0
    x, scale = gpu(np.eye(256).astype(reference.E4M3)), torch.ones(128, device="cuda")
    weight, out = gpu(reference.pack_int4(q)), Output((256, 128))
    for config in every_config(_core.fp8int4_op(), 128, 256, [""]):
        _core.fp8int4_gemm(x, weight, scale, out.poisoned(), config=config)
        assert out.error(gpu(q).double()) == 0, config


def test_no_tokens_and_batch_dimensions(rng):
    gemm = Gemm(rng, 6, 64, 128)
    x, out = gemm.x.view(2, 3, 128), gemm.out.poisoned().view(2, 3, 64)
    _core.fp8int4_gemm(x[:0], gemm.weight, gemm.scale, out[:0])
    assert out.isnan().all()
    gemm.x, gemm.options["x_scale"] = x, gemm.options["x_scale"].view(2, 3)
    gemm.run(out)
    assert gemm.out.error(gemm.expected) <= gemm.bound


@pytest.mark.parametrize("m", [32769, 65537])
def test_offsets_past_four_gigabytes(rng, m):
    n, k = 65536, 128
    q, x = reference.random_int4(rng, k, n), random_fp8(m, k)
    weight, scale = gpu(reference.pack_int4(q)), torch.ones(n, device="cuda")
    out = torch.empty(m, n, device="cuda", dtype=torch.bfloat16)
    expected = x[-2:].double() @ gpu(q).double()
    configs = every_config(_core.fp8int4_op(), n, k, [""])
    for config in [None, *(c for c in configs if "tile_n=128 tile_m=64" in c)]:
        out[-2:] = float("nan")
        _core.fp8int4_gemm(x, weight, scale, out, config=config)
        assert (out[-2:] - expected).norm() <= 3e-3 * expected.norm(), config


@needs_hopper
def test_zero_points_of_more_tokens_than_the_workspace_holds(rng):
    m, n, k = 10000, 64, 28672
    gemm = Gemm(rng, 1, n, k, 32, zeros=True)
    config = _core.heuristic(gemm.cell[0], m, n, k, 0)
    assert _core.workspace_bytes(gemm.cell[0], m, n, k, 0, config) <= 64 << 20
    gemm.x = gemm.x.view(torch.uint8).repeat(m, 1).view(gemm.x.dtype)
    gemm.options["x_scale"] = gemm.options["x_scale"].repeat(m)
    gemm.out, gemm.expected = Output((m, n), "float16"), gemm.expected.repeat(m, 1)
    assert gemm.wrong(["kernel=wgmma tile_n=128 tile_m=128 groups_n=2"]) == {}


def test_the_same_bits_each_time_also_on_two_streams(rng):
    gemm = Gemm(rng, 1, 256, 8192)
    op, n, k = gemm.cell
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for config, _ in _core.candidates(op, 1, n, k, 0)[:8]:
        outs = torch.full((100, 1, n), float("nan"), device="cuda", dtype=torch.float16)
        torch.cuda.synchronize()
        for index, out in enumerate(outs):
            with torch.cuda.stream(streams[index % 2]):
                gemm.run(out, config=config)
        torch.cuda.synchronize()
        assert (outs == outs[0]).all(), config


def test_operands_that_the_previous_kernel_has_just_written(rng):
    """Our quantiser lets its successor start early, and here writes its x and then its weights."""
    m, n, k = 16, 4096, 4096
    gemm, sources, outs = Gemm(rng, m, n, k), [], []
    weight = gemm.weight.view(torch.float8_e4m3fn)
    scales = torch.empty(n, device="cuda")
    for target in [gemm.x, weight] * 8:
        sources.append((torch.randn(target.shape, device="cuda"), target))
        outs.append(torch.empty_like(gemm.out.tensor))

    def chain(pause):
        for (source, target), out in zip(sources, outs, strict=True):
            _core.quantize_fp8(source, target, scales[: len(target)], stream=stream())
            pause()
            gemm.run(out)
            pause()

    def results(run):
        gemm.x.view(torch.uint8).zero_()
        gemm.weight.zero_()
        run()
        return torch.stack(outs)

    one_by_one = results(lambda: chain(torch.cuda.synchronize))
    assert torch.equal(results(captured(lambda: chain(lambda: None)).replay), one_by_one)


def test_a_thread_that_has_not_used_cuda(rng):
    gemm = Gemm(rng, 70, 256, 512)
    operands = [_core.view(t) for t in (gemm.x, gemm.weight, gemm.scale, gemm.out.poisoned())]
    options = {k: _core.view(v) if torch.is_tensor(v) else v for k, v in gemm.options.items()}
    thread = threading.Thread(target=_core.fp8int4_gemm, args=operands, kwargs=options)
    thread.start()
    thread.join()
    assert gemm.out.error(gemm.expected) <= gemm.bound


def test_a_first_call_inside_a_capture():
    here = Path(__file__).parent
    script = f"""
import sys; sys.path[:0] = {[str(here), str(here.parent)]}
from test_fp8int4 import *
gemm = Gemm(np.random.default_rng(0), 70, 256, 512, 128, zeros=True)
captured(gemm.run).replay()
replayed = gemm.out.tensor.clone()
assert gemm.out.error(gemm.expected) <= gemm.bound and torch.equal(gemm.run(), replayed)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
