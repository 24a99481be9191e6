"""Words that are put in order on the device, which is the CPU where there is no GPU."""

import os
from functools import partial

import checkpoint_files as files
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from paddle_tune import _core  # noqa: E402
from paddle_tune.checkpoint import plain_experts, tensor_files  # noqa: E402
from paddle_tune.checkpoint.experts import read_share  # noqa: E402
from paddle_tune.torch import _uploading  # noqa: E402
from paddle_tune.torch.nn import QuantizedLinear, QuantizedMoE  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() and _core.gpu_count() else "cpu"
STORAGE, PREFIX = QuantizedLinear._shared.storage, "model.layers.0.mlp"
QKV = [f"model.layers.0.self_attn.{it}_proj" for it in "qkv"]
WRITERS = {
    "gptq": files.gptq,
    "gptq_int8": partial(files.gptq, bits=8),
    "gptq_asymmetric": partial(files.gptq, asymmetric=True),
    "awq": files.awq,
    "compressed_tensors": files.compressed_tensors,
}


def save(folder, writer, experts=3, hidden=384, width=256):
    sizes = dict.fromkeys(["gate", "up"], (width, hidden)) | {"down": (hidden, width)}
    shapes = {f"{PREFIX}.experts.{e}.{it}_proj": sizes[it] for e in range(experts) for it in sizes}
    shapes |= {name: (n, hidden) for name, n in zip(QKV, (192, 32, 32), strict=True)}
    stored, _, settings = files.layers(writer, np.random.default_rng(0), shapes)
    files.save(folder, stored, settings)


def check_same_bytes(load, monkeypatch):
    """Returns how many weights the device put in order."""
    on_host, ordered, plain_elements = load(device="cpu").state_dict(), [], STORAGE._plain_elements
    with monkeypatch.context() as patch:
        patch.setattr(STORAGE, "packs_codes_on", lambda device: True)
        patch.setattr(
            STORAGE, "_plain_elements", lambda *it: ordered.append(0) or plain_elements(*it)
        )
        on_device = load(device=DEVICE).state_dict()
    assert on_device.keys() == on_host.keys()
    for name, it in on_device.items():
        assert it.device.type == DEVICE
        assert torch.equal(it.cpu().view(torch.uint8), on_host[name].view(torch.uint8)), name
    return len(ordered)


@pytest.mark.parametrize("name", WRITERS)
def test_the_device_gives_the_hosts_bytes(name, tmp_path, monkeypatch):
    save(tmp_path, WRITERS[name])
    linear = partial(QuantizedLinear.from_checkpoint, tmp_path, QKV)
    experts = partial(QuantizedMoE.from_checkpoint, tmp_path, PREFIX)
    for load, ordered in (
        (linear, 1),
        (partial(linear, tp=2, rank=1), 1),
        (partial(linear, tp=2, rank=1, split="k"), 1),
        (partial(linear, tp=4, rank=3), 0),  # Shares of 8 channels are padded on the host,
        (partial(linear, tp=8, rank=5, split="k"), 0),  # and so is one that cuts a scale group.
        (experts, 2),
        (partial(experts, tp=2, ep=3, rank=3), 2),
        (partial(experts, tp=16, rank=15), 0),
    ):
        assert check_same_bytes(load, monkeypatch) == ordered, load.keywords


@pytest.mark.parametrize("slab_words", [5, 1000, 2**20])
def test_slabs_and_threads_may_cut_blocks_anywhere(slab_words, monkeypatch):
    monkeypatch.setattr(_uploading, "_SLAB_WORDS", slab_words)
    monkeypatch.setattr(_uploading, "_LEAST_THREAD_WORDS", 100)
    words = np.random.default_rng(slab_words).integers(2**31, size=(11, 29, 40), dtype=np.int32)
    words = words[:, :, 3:26]
    assert np.array_equal(_uploading.stacked_on(DEVICE, list(words)).cpu().numpy(), words)


def test_activation_order_is_left_to_the_host(tmp_path, monkeypatch):
    save(tmp_path, partial(files.gptq, order=1))
    for kind, name in (QuantizedLinear, QKV), (QuantizedMoE, PREFIX):
        assert not check_same_bytes(partial(kind.from_checkpoint, tmp_path, name), monkeypatch)


def test_experts_share_the_windows_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_WINDOW", 2**19)
    monkeypatch.setattr(tensor_files, "_LARGEST_COPIED", 0)
    save(tmp_path, files.gptq, experts=32, hidden=256, width=128)
    before = len(os.listdir("/proc/self/fd"))
    stored = read_share(tmp_path, PREFIX, 1, 1, 0, as_stored=True)
    assert 1 < len(os.listdir("/proc/self/fd")) - before < 10  # For 96 tensors.
    assert np.array_equal(stored.down.elements, plain_experts(tmp_path, PREFIX).down.elements)
    del stored
    assert len(os.listdir("/proc/self/fd")) == before


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("writer", [files.gptq, files.awq])
def test_the_gpu_holds_the_codes_twice_at_most(writer, tmp_path):
    save(tmp_path, writer, experts=1, hidden=1024, width=1024)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    name = f"{PREFIX}.experts.0.down_proj"
    layer = QuantizedLinear.from_checkpoint(tmp_path, name, device=DEVICE)
    assert torch.cuda.max_memory_allocated() - before <= 2.05 * layer.weight.nbytes
