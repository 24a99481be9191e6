"""Every cuBLASLt algorithm that the tuner may store, on the calls that its entry may meet."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
from command_line import ROOT
from gpu_tensors import Output, captured, stream, torch

import paddle_tune
from paddle_tune import _core

BOUND = reference.ERROR_BOUND | {"float32": 5e-6}
BIASES = ["none", "row", "full"]
VERSION = _core.cublaslt_version()
FIRST_CHOICE = f"kernel=cublaslt version={VERSION}"


def shifted(tensor, elements):
    """A copy that starts so many elements into its allocation."""
    return tensor.new_empty(tensor.numel() + elements)[elements:].view_as(tensor).copy_(tensor)


class Gemm:
    def __init__(self, m, n, k, dtype="bfloat16", transposed=False, bias="none", tf32=False):
        generator = torch.Generator("cuda").manual_seed(m + n + k)

        def random(*shape, scale=1):
            values = torch.randn(shape, device="cuda", generator=generator) * scale
            return values.to(getattr(torch, dtype))

        self.cell = (_core.matmul_op(dtype, transposed, bias, tf32), _core.bucket(m), n, k)
        self.tf32, self.bound = tf32, 1e-3 if tf32 else BOUND[dtype]
        self.a = random(m, k, scale=k**-0.5)
        self.b = random(n, k).T if transposed else random(k, n)
        self.bias = {"none": None, "row": random(n), "full": random(m, n)}[bias]
        self.expected = self.a.double() @ self.b.double()
        if self.bias is not None:
            self.expected += self.bias
        self.out = Output((m, n), dtype)

    def run(self, config=None, **options):
        out = self.out.poisoned()
        options |= {"bias": self.bias, "tf32": self.tf32, "config": config, "stream": stream()}
        _core.matmul(self.a, self.b, out, **options)
        return out

    def configs(self):
        return list(dict(_core.candidates(*self.cell, 0)))

    def error(self, config=None, **options):
        self.run(config, **options)
        return self.out.error(self.expected)

    def wrong(self):
        errors = {config: self.error(config) for config in [None, *self.configs()]}
        return {config: error for config, error in errors.items() if not error <= self.bound}


@pytest.mark.parametrize("dtype", BOUND)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("bias", BIASES)
def test_every_candidate_at_the_ends_of_a_bucket(dtype, transposed, bias):
    for m in 17, 32:
        gemm = Gemm(m, 256, 2048, dtype, transposed, bias)
        assert gemm.wrong() == {}
    assert 2 <= len(gemm.configs()) <= 25


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "transposed", "bias"),
    [
        (1, 60, 2048, "bfloat16", True, "row"),
        (5, 50257, 64, "float16", False, "row"),
        (129, 61, 131, "bfloat16", True, "full"),
        (1025, 33, 7, "float32", False, "row"),
        (300, 1, 77, "float16", False, "row"),
        (9, 300, 1, "bfloat16", False, "none"),
        (70001, 24, 40, "bfloat16", True, "row"),
    ],
)
def test_odd_sizes(m, n, k, dtype, transposed, bias):
    assert Gemm(m, n, k, dtype, transposed, bias).wrong() == {}


@pytest.mark.parametrize("elements", [1, 8])
@pytest.mark.parametrize(
    ("name", "bias"), [("a", "none"), ("b", "row"), ("bias", "row"), ("bias", "full")]
)
def test_a_misaligned_operand(name, bias, elements):
    gemm = Gemm(32, 256, 2048, bias=bias)
    setattr(gemm, name, shifted(getattr(gemm, name), elements))
    assert gemm.wrong() == {}


def test_a_misaligned_output():
    gemm = Gemm(32, 256, 2048, bias="row")
    gemm.out.buffer = shifted(gemm.out.buffer, 1)
    start = gemm.out.tensor.storage_offset()
    gemm.out.tensor = gemm.out.buffer[start:-start].view_as(gemm.expected)
    assert gemm.wrong() == {}


def test_float32_uses_tf32_only_when_asked():
    full, rounded = (Gemm(256, 512, 512, "float32", tf32=tf32) for tf32 in (False, True))
    assert full.wrong() == rounded.wrong() == {}
    assert rounded.error() > 10 * full.bound
    for config in rounded.configs():
        assert _core.why_unusable(*full.cell, 0, config) or full.error(config) <= full.bound, config


def test_the_first_choice_is_the_untuned_pick():
    gemm = Gemm(32, 256, 2048)
    assert gemm.configs()[0] == FIRST_CHOICE
    assert torch.equal(gemm.run().clone(), gemm.run(FIRST_CHOICE))


def test_the_stated_workspace_is_enough_and_the_bits_repeat():
    gemm = Gemm(32, 256, 16384)
    for config in gemm.configs():
        size = _core.workspace_bytes(*gemm.cell, 0, config)
        assert size <= 32 << 20
        workspace = torch.full((size + 256,), -1, dtype=torch.int8, device="cuda")
        first = gemm.run(config).clone()
        assert gemm.error(config, workspace=workspace[: max(size, 1)]) <= gemm.bound, config
        assert torch.equal(first, gemm.out.tensor), config
        assert (workspace[size:] == -1).all(), config


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ("algo=21 split_k=4 reduction=1", "reduction must be 0 or 2"),
        ("algo=21 split_k=4 reduction=4", "reduction must be 0 or 2"),
        ("tile=15", "tile needs an algo"),
        ("algo=21 tile_m=64", "no field tile_m"),
        ("algo=99999", "no such algorithm"),
    ],
)
def test_bad_configs_are_refused(fields, reason):
    with pytest.raises(ValueError, match=reason):
        Gemm(32, 256, 2048).run(f"{FIRST_CHOICE} {fields}")


def test_an_entry_of_another_version_is_skipped(tmp_path):
    gemm = Gemm(32, 256, 2048)

    def load(version):
        config = gemm.configs()[-1].replace(f"version={VERSION}", f"version={version}")
        entry = f"paddle_tune/1 device={_core.device_info(0)['name']} {config}\n"
        path = tmp_path / f"{version}.json"
        path.write_text(json.dumps({"{}-{}x{}x{}".format(*gemm.cell): entry}))
        paddle_tune.load(path)

    load(VERSION)
    assert gemm.error() <= gemm.bound
    load(VERSION - 1)
    with pytest.warns(
        paddle_tune.ConfigWarning, match=f"cuBLASLt {VERSION - 1}, but {VERSION} is loaded"
    ):
        assert gemm.error() <= gemm.bound
    stats = paddle_tune.stats()
    assert (stats["hits"], stats["misses"]) == (1, 1)


def test_a_graph_keeps_each_calls_own_bias():
    gemms = [Gemm(24, 192, 8192, bias="row") for _ in range(2)]
    gemms[1].expected -= 2 * gemms[1].bias
    gemms[1].bias = -gemms[1].bias
    graph = captured(lambda: [gemm.run() for gemm in gemms])
    graph.replay()
    assert all(gemm.out.error(gemm.expected) <= gemm.bound for gemm in gemms)


def test_threads():
    gemms = [Gemm(m, 256, 2048, bias="row") for m in (17, 17, 20, 32)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(Gemm.wrong, gemms)) == [{}] * 4


FIRST_CALL_IN_A_CAPTURE = """
import struct
from paddle_tune import _core

bench = _core.Workbench(0)
start = bench.allocate(2048)
bench.write(start, struct.pack("4f", 1, 2, 3, 4))
a, out = (_core.Tensor(start + offset, "float32", (2, 2), None, 0) for offset in (0, 1024))
graph = bench.record(lambda: _core.matmul(a, a, out, stream=bench.stream))
bench.replay(graph)
bench.finish()
print(_core.cublaslt_version(), *struct.unpack("4f", bench.read([start + 1024], 16)))
"""


def python(code, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_a_process_without_a_framework_finds_the_frameworks_library():
    """Or what a tuner's worker stores would be skipped by the server."""
    run = python(FIRST_CALL_IN_A_CAPTURE)
    assert run.stdout == f"{VERSION} 7.0 10.0 15.0 22.0\n", run.stderr


def test_a_missing_library_is_named_with_the_remedy(tmp_path):
    code = """
from paddle_tune import _core
print(_core.cublaslt_version(), _core.why_unsupported("matmul.float16", 8, 8, 0))
"""
    run = python(code, PADDLE_TUNE_CUBLASLT=str(tmp_path / "absent.so"))
    assert run.stdout.startswith("0 matmul and addmm need cuBLASLt"), run.stderr
    assert "absent.so" in run.stdout
    assert "pip install nvidia-cublas" in run.stdout
