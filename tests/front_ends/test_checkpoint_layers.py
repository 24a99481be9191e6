"""Checkpoints through both layers, whole and sharded, against float64."""

from functools import partial

import checkpoint_files as files
import numpy as np
import pytest
import reference
from command_line import ROOT
from reference import ERROR_BOUND, relative_error

SAMPLES = ROOT.parent / "shared" / "checkpoints"
FOLDERS = ("awq", "ct-asymmetric", "ct-mxfp4", "ct-packed", "ct-unpacked", "gptq", "modelopt")
NAME, PREFIX = "model.layers.0.mlp.down_proj", "model.layers.0.mlp"
EXPERTS, HIDDEN, INTERMEDIATE = 4, 128, 256
ONE_ROUNDING = 2e-2  # A bfloat16 intermediate may round to the next fp8 value.


def as_fp8(x, groupsize=-1):
    return reference.dequantize_fp8(*reference.quantize_fp8(x, groupsize))


def hadamard(x, size):
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return (x.reshape(-1, size) @ np.array(signs)).reshape(x.shape)


def output(front, layer, *inputs):
    return front.array(front.placed(layer)(*front.tensors(*inputs))).astype(np.float64)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the samples are not here")
@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize(("split", "tp"), [("n", 1), ("n", 3), ("k", 2), ("k", 3)])
def test_a_published_sample(front, folder, split, tp):
    stored = np.load(SAMPLES / folder / "expected.npz")
    names = [name for name in stored if name != "x"]
    x, expected = stored["x"], np.concatenate([stored[name] for name in names], axis=1)
    read = partial(front.nn.W4A8Linear.from_checkpoint, SAMPLES / folder, names, tp=tp, split=split)
    if split == "n":
        halves = [np.split(output(front, read(rank=rank), x), 2, axis=1) for rank in range(tp)]
        out = np.concatenate(np.concatenate(halves, axis=2), axis=1)
        assert relative_error(out, expected) < ERROR_BOUND["bfloat16"]
        return
    # A rank scales its own part of x. One value at a time is exact, and gives the weights back.
    identity = np.eye(x.shape[1] // tp, dtype=np.float16)
    w = np.concatenate([output(front, read(rank=rank), identity) for rank in range(tp)])
    assert relative_error(x @ w, expected) < ERROR_BOUND["float16"]


@pytest.mark.parametrize("static", [False, True])
def test_smoothing_a_static_scale_and_a_bias_on_each_rank(front, rng, tmp_path, static):
    stored, weights, settings = files.layers(files.modelopt, rng, {NAME: (32, 256)})
    smoothing, bias = rng.uniform(0.2, 3, 256).astype(np.float32), rng.normal(size=32)
    stored |= {f"{NAME}.pre_quant_scale": smoothing, f"{NAME}.bias": bias.astype(np.float32)}
    files.save(tmp_path, stored, settings)
    x = rng.standard_normal((2, 3, 256), np.float32)
    assert (np.abs(x * smoothing) > files.X_ABSMAX).any()
    for rank, part in enumerate([slice(128), slice(128, 256)]):
        options = {"tp": 2, "rank": rank, "split": "k", "static_x_scale": static}
        layer = front.nn.W4A8Linear.from_checkpoint(tmp_path, NAME, **options)
        seen, scale = (x * smoothing)[..., part], np.float32(files.X_ABSMAX / 448)
        if static:
            seen = (seen / scale).clip(-448, 448).astype(reference.E4M3).astype(float) * scale
        expected = (seen if static else as_fp8(seen)) @ weights[NAME][:, part].T + bias * (1 - rank)
        assert (
            relative_error(output(front, layer, x[..., part]), expected) < ERROR_BOUND["bfloat16"]
        )
        assert output(front, layer, np.zeros((0, 128), np.float32)).shape == (0, 32)
        with pytest.raises(ValueError, match="must be .* K=128"):
            output(front, layer, np.zeros((3, 1), np.float32))


def test_a_linear_layer_rotates_x(front, rng, tmp_path):
    name = f"{PREFIX}.experts.0.down_proj"
    stored, weights, settings = files.layers(files.ernie, rng, {name: (128, 256)})
    layer = front.nn.W4A8Linear.from_checkpoint(files.save(tmp_path, stored, settings), name)
    x = rng.standard_normal((5, 256), np.float32)
    expected = as_fp8(hadamard(x, 32)) @ weights[name].T
    assert relative_error(output(front, layer, x), expected) < ERROR_BOUND["bfloat16"]
    assert output(front, layer, np.zeros((0, 256), np.float32)).shape == (0, 128)


@pytest.mark.parametrize(
    ("writer", "options", "said"),
    [(files.nvfp4, {}, "'fp8', but .*'nvfp4'"), (files.awq, {"static_x_scale": True}, "no activ")],
)
def test_what_a_linear_layer_refuses_by_name(front, rng, tmp_path, writer, options, said):
    stored, _, settings = files.layers(writer, rng, {NAME: (32, 128)})
    with pytest.raises(ValueError, match=f"{NAME}.*{said}"):
        front.nn.W4A8Linear.from_checkpoint(files.save(tmp_path, stored, settings), NAME, **options)


def test_exponents_too_far_apart_are_refused_by_name_or_rounded(front, rng, tmp_path):
    stored, weights, settings = files.layers(files.mxfp4, rng, {NAME: (32, 128)})
    stored[f"{NAME}.weight_scale"][3, 0], weights[NAME][3, :32] = 60, 0
    files.save(tmp_path, stored, settings)
    with pytest.raises(ValueError, match=f"{NAME}.*channel 3.*round_small_groups"):
        front.nn.W4A8Linear.from_checkpoint(tmp_path, NAME)
    layer = front.nn.W4A8Linear.from_checkpoint(tmp_path, NAME, round_small_groups=True)
    assert (
        relative_error(output(front, layer, np.eye(128, dtype=np.float16)), weights[NAME].T) < 1e-3
    )


OWN_ARITHMETIC = {
    "awq": (files.awq, "16bit"),
    "activation order": (partial(files.gptq, order=1, asymmetric=True), "16bit"),
    "int8": (partial(files.gptq, bits=8, groupsize=128), "16bit"),
    "mxfp4": (files.mxfp4, "16bit"),
    "nvfp4": (files.nvfp4, "16bit"),
    "fp8": (files.fp8, "fp8"),
    "fp8_block": (files.fp8_block, "fp8"),
    "w4a8": (files.modelopt, "fp8"),
}


@pytest.mark.parametrize(("split", "tp"), [("n", 1), ("n", 16), ("k", 8)])
@pytest.mark.parametrize("kind", OWN_ARITHMETIC)
def test_a_layer_runs_in_its_checkpoints_arithmetic(front, rng, tmp_path, kind, split, tp):
    """Its shares cut scale groups, or are no multiple of 16."""
    writer, input_format = OWN_ARITHMETIC[kind]
    stored, weights, settings = files.layers(writer, rng, {NAME: (128, 384)})
    files.save(tmp_path, stored, settings)
    x, rank = rng.standard_normal((3, 384)).astype(reference.BFLOAT16), tp // 3
    read = partial(front.nn.QuantizedLinear.from_checkpoint, tmp_path, NAME, device=front.device)
    if (kind, split) == ("activation order", "k"):
        split, tp, rank = "n", 2, 1
    layer = read(tp=tp, rank=rank, split=split)
    w = np.split(weights[NAME], tp, "nk".index(split))[rank]
    x = x[:, : w.shape[1]].copy()
    assert (layer.input_format, layer.out_features, layer.in_features) == (input_format, *w.shape)
    error = relative_error(front.array(layer(front.tensor(x))), x.astype(float) @ w.T)
    assert error < 4e-3 if input_format == "16bit" else 4e-3 < error < 0.05


def test_experts_in_activation_order(front, rng, tmp_path):
    sizes = {"gate": (128, HIDDEN), "up": (128, HIDDEN), "down": (HIDDEN, 128)}
    stored, w = {}, {}
    for expert in range(2):
        for role, shape in sizes.items():
            name = f"{PREFIX}.experts.{expert}.{role}_proj"
            writer = partial(files.gptq, order=2 * expert + (role == "down"))
            own, values, settings = files.layers(writer, rng, {name: shape})
            stored, w[expert, role] = stored | own, values[name]
    layer = front.nn.QuantizedMoE.from_checkpoint(files.save(tmp_path, stored, settings), PREFIX)
    x = rng.standard_normal((2, 1, HIDDEN)).astype(np.float16)
    ids, weights = np.int32([[[1]], [[0]]]), np.ones((2, 1, 1), np.float32)
    for token, out in enumerate(output(front, layer, x, ids, weights)):
        gate, up, down = (w[1 - token, role].T for role in sizes)
        expected = reference.swiglu(x[token].astype(float) @ np.hstack([gate, up])) @ down
        assert relative_error(out, expected) < 2e-3


def test_activations_that_we_lack_are_told_once(front, rng, tmp_path, recwarn):
    stored, _, settings = files.layers(partial(files.nvfp4, modelopt=True), rng, {NAME: (16, 32)})
    read = partial(front.nn.QuantizedLinear.from_checkpoint, files.save(tmp_path, stored, settings))
    assert read(NAME, input_format="16bit").input_format == "16bit" and not recwarn
    assert [read(NAME).input_format for _ in range(2)] == ["16bit"] * 2
    assert ["made for nvfp4 activations" in str(it.message) for it in recwarn] == [True]


WRITERS = {
    "bfloat16 scales": files.compressed_tensors,
    "zero points": files.awq,
    "smoothed": files.modelopt,
    "rotated": files.ernie,
    "mxfp4": files.mxfp4,
    "fp8": files.fp8_block,
}


@pytest.mark.parametrize(("tp", "ep"), [(1, 1), (2, 2)])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_rank_of_experts_takes_the_models_ids(front, rng, tmp_path, kind, tp, ep):
    def name(expert, role):
        return f"{PREFIX}.experts.{expert}.{role}_proj"

    sizes = dict.fromkeys(["gate", "up"], (INTERMEDIATE, HIDDEN)) | {"down": (HIDDEN, INTERMEDIATE)}
    shapes = {name(it, role): sizes[role] for it in range(EXPERTS) for role in sizes}
    stored, w, settings = files.layers(WRITERS[kind], rng, shapes)
    smoothing = np.ones((EXPERTS, INTERMEDIATE), np.float32)
    if kind == "smoothed":
        smoothing[:] = rng.uniform(0.2, 3, smoothing.shape)
        stored |= {f"{name(it, 'down')}.pre_quant_scale": smoothing[it] for it in range(EXPERTS)}
    files.save(tmp_path, stored, settings)
    x = rng.standard_normal((9, HIDDEN), np.float32).astype(reference.BFLOAT16)
    ids, weights = rng.integers(-1, EXPERTS + 1, (9, 3)), rng.random((9, 3), np.float32)
    groupsize = 128 if kind == "fp8" else -1

    for rank in range(tp * ep):
        expected, part = np.zeros(x.shape), np.split(np.arange(INTERMEDIATE), tp)[rank % tp]
        for expert in np.split(np.arange(EXPERTS), ep)[rank // tp]:
            gate_up = np.concatenate([w[name(expert, role)][part] for role in ("gate", "up")])
            middle = reference.swiglu((as_fp8(x, groupsize) @ gate_up.T).astype(x.dtype))
            middle *= smoothing[expert, part]
            middle = as_fp8(hadamard(middle, 32) if kind == "rotated" else middle, groupsize)
            share = (weights * (ids == expert)).sum(axis=1, keepdims=True)
            expected += share * (middle @ w[name(expert, "down")][:, part].T)
        layer = front.nn.W4A8MoE.from_checkpoint(tmp_path, PREFIX, tp=tp, ep=ep, rank=rank)
        assert relative_error(output(front, layer, x, ids, weights), expected) < ONE_ROUNDING
        assert output(front, layer, x[:0], ids[:0], weights[:0]).shape == (0, HIDDEN)
        assert not output(front, layer, x, np.full_like(ids, -1), weights).any()


def test_gpt_oss_as_published_matches_its_own_experts(front, rng, tmp_path):
    if front.gpu:
        pytest.skip("it tests the reader, and importing transformers takes long")
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    hidden, inner, tokens = 96, 192, 24
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_local_experts": EXPERTS}
    config = transformers.GptOssConfig(**sizes, experts_implementation="eager")
    theirs, stored = GptOssExperts(config), {}
    for gemm, n, k in (
        ("gate_up_proj", 2 * inner, hidden),
        ("down_proj", hidden, inner),
    ):
        codes, exponents = reference.random_mxfp4(rng, EXPERTS, n, k, exponents=(121, 126))
        blocks = codes.reshape(EXPERTS, n, -1, 16)
        bias = (2 * rng.standard_normal((EXPERTS, n))).astype(reference.BFLOAT16)
        own = {"blocks": blocks, "scales": exponents, "bias": bias}
        stored |= {f"{PREFIX}.experts.{gemm}_{part}": it for part, it in own.items()}
        packed = torch.from_numpy(blocks), torch.from_numpy(exponents)
        getattr(theirs, gemm).data = convert_moe_packed_tensors(*packed, dtype=torch.float32)
        getattr(theirs, f"{gemm}_bias").data = torch.from_numpy(bias.astype(np.float32))
    files.save(tmp_path, stored, {"quant_method": "mxfp4"}, **config.to_dict())

    x = rng.standard_normal((tokens, hidden), np.float32)
    ids = rng.permuted(np.tile(np.arange(EXPERTS), (tokens, 1)), axis=1)[:, :2].copy()
    weights = rng.random((tokens, 2), np.float32)
    expected = theirs(*map(torch.from_numpy, (x, ids, weights))).detach().numpy()
    for tp, ep in (1, 1), (2, 2):
        read = partial(front.nn.W4A8MoE.from_checkpoint, tmp_path, PREFIX, tp=tp, ep=ep)
        out = sum(output(front, read(rank=rank), x, ids, weights) for rank in range(tp * ep))
        assert relative_error(out, expected) < 0.06  # Two roundings to fp8, of 2.7% each.


@pytest.mark.parametrize(
    ("writer", "input_format"),
    [
        (files.gptq, None),
        (partial(files.gptq, bits=8), None),
        (files.awq, None),
        (files.awq, "fp8"),
        (files.compressed_tensors, None),
        (files.fp8, None),
    ],
)
def test_packing_on_a_gpu_gives_the_hosts_bytes(
    front, rng, tmp_path, monkeypatch, writer, input_format
):
    if front.name != "PyTorch":
        pytest.skip("Paddle's weights are packed on the host")
    sizes = dict.fromkeys(["gate", "up"], (256, 512)) | {"down": (512, 256)}
    shapes = {f"{PREFIX}.experts.{e}.{it}_proj": sizes[it] for e in range(2) for it in sizes}
    stored, _, settings = files.layers(writer, rng, shapes | {NAME: (48, 512)})
    files.save(tmp_path, stored, settings)

    def states(device):
        options = {"input_format": input_format, "device": device, "tp": 2, "rank": 1}
        linear = front.nn.QuantizedLinear.from_checkpoint(tmp_path, NAME, split="k", **options)
        experts = front.nn.QuantizedMoE.from_checkpoint(tmp_path, PREFIX, **options)
        return [it for layer in (linear, experts) for it in layer.buffers()]

    storage, packed = front.ops.QuantizedWeight._storage, []
    on_host, packed_codes = states("cpu"), storage.packed_codes
    monkeypatch.setattr(storage, "packed_codes", lambda *it: packed.append(it) or packed_codes(*it))
    if not front.gpu:  # The op has a CPU kernel too.
        monkeypatch.setattr(storage, "packs_codes_on", lambda device: True)
    on_device = states(front.device)
    assert len(packed) == 3 <= len(on_host)
    assert all(front.same_bits(*pair) for pair in zip(on_host, on_device, strict=True))
