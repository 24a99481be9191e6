import json
import subprocess
import sys
import tracemalloc
from functools import partial

import checkpoint_files as stored
import numpy as np
import pytest
import reference
from checkpoint_files import dequantized, layers, save
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_tune.checkpoint import Checkpoint, Variant, read_linear, shard_int4, tensor_files
from paddle_tune.checkpoint.layouts import LAYOUTS
from paddle_tune.errors import InputError

A, B = "model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.k_proj"
CT, GPTQ = stored.compressed_tensors, stored.gptq
WRITERS = {
    "packed": CT,
    "packed, asymmetric": partial(CT, asymmetric=True),
    "packed, per channel": partial(CT, groupsize=-1),
    "packed, per channel, asymmetric": partial(CT, groupsize=-1, asymmetric=True),
    "packed, a short last group": partial(CT, groupsize=256),
    "packed, groups of 96": partial(CT, groupsize=96),
    "unpacked": partial(CT, groupsize=128, unpacked=True),
    "unpacked, asymmetric": partial(CT, asymmetric=True, unpacked=True),
    "awq": partial(stored.awq, groupsize=128),
    "gptq": GPTQ,
    "gptq, per channel": partial(GPTQ, groupsize=-1),
    "gptq, asymmetric": partial(GPTQ, asymmetric=True),  # Its zeros of 0 borrow.
    "gptq v2": partial(GPTQ, asymmetric=True, version="gptq_v2"),
    "auto-round": stored.auto_round,
    "auto-round, asymmetric": partial(stored.auto_round, packing="auto_round"),
    "auto-round, as awq": partial(stored.auto_round, packing="auto_round:auto_awq"),
    **{
        f"auto-round 0.4, {it}": partial(stored.old_auto_round, backend=f"auto_round:{it}")
        for it in ("exllamav2", "triton", "gptq:exllamav2", "gptq:triton", "gptq", "awq")
    },
    "modelopt": stored.modelopt,
    "mxfp4": stored.mxfp4,
}


def written(folder, rng, writer=CT, tensors=None, changes=None, k=384, **options):
    """Two layers. `tensors` replaces the first one's, or with None removes them."""
    own, w, quantization = layers(writer, rng, {A: (128, k), B: (64, k)})
    own |= {f"{A}.{suffix}": array for suffix, array in (tensors or {}).items()}
    own = {name: array for name, array in own.items() if array is not None}
    save(folder, own, quantization | (changes or {}), **options)
    return w


@pytest.mark.parametrize("writer", WRITERS)
def test_every_share_is_exact(tmp_path, rng, writer, monkeypatch):
    for layout in LAYOUTS.values():
        monkeypatch.setattr(layout, "tile", layout.tile and (48, 80))
    monkeypatch.setattr(tensor_files, "_LARGEST_COPIED", 1024)  # So that the weights are mapped.
    w = written(tmp_path, rng, WRITERS[writer], shards=3)
    checkpoint = Checkpoint(tmp_path)
    for split, axis, tp in ("n", 0, 1), ("n", 0, 4), ("k", 1, 2), ("k", 1, 3), ("k", 1, 4):
        for rank in range(tp):
            layer = read_linear(checkpoint, [A, B], tp=tp, rank=rank, split=split)
            expected = np.concatenate([np.split(w[it], tp, axis)[rank] for it in (A, B)])
            np.testing.assert_array_equal(dequantized(layer), expected)


def test_scales_keep_their_dtype_and_the_largest_groups(tmp_path, rng):
    written(tmp_path, rng, partial(CT, groupsize=128))
    shares = [read_linear(tmp_path, A, tp=tp, split="k") for tp in (1, 2, 3, 4)]
    assert [it.variant for it in shares] == [Variant("int4", size) for size in (128, 64, 128, 32)]
    assert {it.scale.dtype for it in shares} == {np.dtype(reference.BFLOAT16)}
    assert all(it.weight.flags.writeable and it.scale.flags.writeable for it in shares)


def test_biases_and_activation_scales(tmp_path, rng):
    bias, smoothing = rng.random(128, np.float32), rng.random(384, np.float32)
    more = {"bias": bias, "input_scale": np.float32(0.5)}
    written(tmp_path, rng, stored.modelopt, more)
    fused = read_linear(tmp_path, [B, A], tp=2, rank=1)
    assert (fused.bias == np.concatenate([np.zeros(32), bias[64:]])).all()
    assert (fused.x_scale, fused.x_scale.dtype, fused.pre_quant_scale) == (0.5, np.float32, None)

    written(tmp_path, rng, stored.modelopt, more | {"pre_quant_scale": smoothing})
    first, second = (read_linear(tmp_path, A, tp=2, rank=it, split="k") for it in (0, 1))
    assert (first.bias == bias).all() and second.bias is None
    assert (second.pre_quant_scale == smoothing[192:]).all()
    with pytest.raises(InputError, match="q_proj, .*k_proj: .*pre_quant_scale"):
        read_linear(tmp_path, [A, B])


@pytest.mark.parametrize(("kind", "x_scale"), [("float", 0.25), ("int", None)])
def test_only_an_fp8_activation_scale_is_taken(tmp_path, rng, kind, x_scale):
    inputs = {"type": kind, "num_bits": 8, "strategy": "tensor", "dynamic": False}
    changes = stored.ct_settings({"num_bits": 4, "group_size": 64}, input_activations=inputs)
    written(tmp_path, rng, CT, {"input_scale": np.float16([0.25])}, changes)
    assert read_linear(tmp_path, A).x_scale == x_scale


def test_key_value_heads_are_replicated(tmp_path, rng):
    w = written(tmp_path, rng)
    layer = read_linear(tmp_path, [A, B], tp=8, rank=5, replicas=[1, 4])
    np.testing.assert_array_equal(dequantized(layer), np.concatenate([w[A][80:96], w[B][32:]]))


@pytest.mark.parametrize(
    ("writer", "file", "nest"),
    [
        (GPTQ, "quantize_config.json", None),
        (stored.awq, "quantization_config.json", None),
        (stored.modelopt, "hf_quant_config.json", "quantization"),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, rng, writer, file, nest):
    w = written(tmp_path, rng, writer)
    quantization = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match="q_proj: it is quantised, but no quantization_config"):
        read_linear(tmp_path, A)
    (tmp_path / file).write_text(json.dumps({nest: quantization} if nest else quantization))
    np.testing.assert_array_equal(dequantized(read_linear(tmp_path, A)), w[A])


def test_whole_numbers_as_text_or_with_a_point(tmp_path, rng):
    w = written(tmp_path, rng, GPTQ, changes={"bits": "4", "group_size": 64.0})
    np.testing.assert_array_equal(dequantized(read_linear(tmp_path, A)), w[A])


def test_desc_act_is_taken_if_the_groups_are_in_order(tmp_path, rng):
    w = written(tmp_path, rng, GPTQ, changes={"desc_act": True})
    np.testing.assert_array_equal(dequantized(read_linear(tmp_path, A)), w[A])


def test_auto_round_overrides_by_name_and_by_pattern(tmp_path, rng):
    extra = {A: {"group_size": 32, "sym": False}, ".*self_attn.*": {"bits": 16}}
    save(tmp_path, {}, stored.auto_round(rng, 16, 64)[2] | {"extra_config": extra})
    layers = A, B, "model.layers.0.mlp.up_proj", "lm_head"
    unquantized = Variant("unquantized")
    expected = [Variant("int4", 32, True), unquantized, Variant("int4", 64), unquantized]
    assert list(map(Checkpoint(tmp_path).variant, layers)) == expected


SHUFFLED = np.arange(384, dtype=np.int32) % 6
BY_64 = {"num_bits": 4, "group_size": 64}
ROTATION = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}


def ending_in(last, others, shape, dtype):
    array = np.full(shape, others, dtype)
    array[-1, -1] = last
    return array


@pytest.mark.parametrize(
    ("writer", "tensors", "changes", "cause"),
    [
        (GPTQ, {"g_idx": SHUFFLED}, {}, "activation order"),
        (GPTQ, {"g_idx": None}, {"desc_act": True}, "activation order"),
        (CT, {"weight_g_idx": SHUFFLED}, {}, "activation order"),
        (CT, {}, stored.ct_settings(BY_64 | {"actorder": "group"}), "activation order"),
        (GPTQ, {"g_idx": np.zeros(384, np.int32)}, {}, "does not give each group 64 columns"),
        (GPTQ, {}, {"bits": 3}, "3 bits"),
        (partial(CT, bits=8, groupsize=32), {}, {}, "group size is 32, which no int8 kernel takes"),
        (partial(GPTQ, bits=8, groupsize=128, asymmetric=True), {}, {}, "int8 .* zero points"),
        (stored.nvfp4, {}, {}, "it is nvfp4, which the fp8 ops do not take"),
        (stored.nvfp4, {"weight_global_scale": np.float32([0])}, {}, "one positive number"),
        (stored.mxfp4, {"weight_scale": np.full((128, 12), 255, np.uint8)}, {}, "NaN"),
        (partial(CT, groupsize=48), {}, {}, "group size is 48"),
        (partial(CT, groupsize=16), {}, {}, "group size is 16"),
        (GPTQ, {}, {"group_size": 128}, r"scales is F16 \[6,128\].*\[3,128\]"),
        (GPTQ, {}, {"checkpoint_format": "gptq_v2"}, "zero point of 7"),
        (GPTQ, {"qzeros": ending_in(0x67777777, 0x77777777, (6, 16), np.int32)}, {}, "point of 7"),
        (GPTQ, {"scales": ending_in(-np.inf, -65504, (6, 128), np.float16)}, {}, "infinity"),
        (GPTQ, {"scales": ending_in(np.inf, 1, (6, 128), reference.BFLOAT16)}, {}, "infinity"),
        (GPTQ, {}, {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ, {}, {"bits": "four"}, "'bits' is 'four'"),
        (GPTQ, {}, {"quant_method": "awq"}, "AWQ checkpoint_format is 'gptq'"),
        (GPTQ, {}, {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        (stored.auto_round, {}, {"packing_format": "mlx"}, "packed as 'mlx'"),
        (partial(stored.old_auto_round, backend="itrex"), {}, {}, "packed as 'itrex'"),
        (stored.auto_round, {}, {"data_type": "nv_fp"}, "weights are 'nv_fp'"),
        (stored.auto_round, {}, {"extra_config": {A: {"bits": 2}}}, "2 bits"),
        (stored.auto_round, {}, {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (stored.awq, {}, {"version": "gemv"}, "gemv"),
        (stored.modelopt, {}, {"quant_algo": "NVFP4_SVD"}, "NVFP4_SVD"),
        (stored.modelopt, {"input_scale": np.float32(0)}, {}, "one positive number"),
        (CT, {}, {"transform_config": ROTATION}, "rotates activations"),
        (CT, {"weight_scale": None}, {}, "has no tensor .*weight_scale"),
        (CT, {"weight_scale": np.full((128, 6), np.nan, np.float16)}, {}, "NaN"),
        (CT, {"weight_shape": np.array([128, 192])}, {}, "weight_shape"),
        (CT, {"weight_zero_point": np.ones((128, 6), np.int8)}, {}, "zero point of 9"),
        (CT, {"bias": np.zeros(64, np.float16)}, {}, r"bias is F16 \[64\]"),
        (WRITERS["unpacked"], {"weight": np.full((128, 384), 8, np.int8)}, {}, "fit in 4 bits"),
        (WRITERS["unpacked"], {"weight": np.ones((128, 384), np.float16)}, {}, "not quantised"),
    ],
)
def test_what_cannot_be_taken_names_the_layer(tmp_path, rng, writer, tensors, changes, cause):
    written(tmp_path, rng, writer, tensors, changes)
    with pytest.raises(InputError, match=f"^layer {A}: .*{cause}"):
        read_linear(tmp_path, A)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tp": 8, "split": "k"}, "q_proj: .* cuts a scale group .* plain_linear"),
        ({"tp": 3}, "q_proj: 3 ranks cannot divide N=128"),
        ({"tp": 10**30}, "cannot divide N=128"),
        ({"tp": np.int64(2**60)}, "cannot divide N=128"),
        ({"name": A[:-1]}, f"no such layer; did you mean '{A}'"),
        ({"name": []}, "name is"),
        ({"tp": 2, "rank": 2}, "rank is 2"),
        ({"rank": -1}, "rank is -1"),
        ({"tp": 0}, "tp must be"),
        ({"split": "K"}, "split is 'K'"),
        ({"tp": 4, "replicas": [3]}, "replicas is"),
        ({"tp": 4, "replicas": [0]}, "replicas is"),
        ({"tp": 4, "replicas": [2], "split": "k"}, "replicas is"),
        ({"checkpoint": "nonesuch"}, "q_proj: there is no checkpoint at nonesuch"),
    ],
)
def test_a_bad_request(tmp_path, rng, arguments, cause):
    written(tmp_path, rng)
    with pytest.raises(InputError, match=cause):
        read_linear(**{"checkpoint": tmp_path, "name": A} | arguments)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("kept", [None, 0, 20, -1])
def test_a_lost_shard_is_an_error_even_if_it_held_only_the_bias(tmp_path, rng, index, kept):
    w = written(tmp_path, rng, CT, {"bias": np.ones(128, np.float16)}, shards=7, index=index)
    last = tmp_path / "model-00007-of-00007.safetensors"
    last.unlink() if kept is None else last.write_bytes(last.read_bytes()[:kept])
    cause = "missing" if kept is None else "cut off"
    with pytest.raises(InputError, match=f"^layer {A}: .*{last.name} is {cause}"):
        read_linear(tmp_path, A)
    if index:
        np.testing.assert_array_equal(dequantized(read_linear(tmp_path, B)), w[B])


def test_pickles_and_mixed_folders_are_refused(tmp_path, rng):
    written(tmp_path, rng)
    (tmp_path / "old.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes())
    with pytest.raises(InputError, match="is in both"):
        read_linear(tmp_path, A)
    for path in tmp_path.glob("*.safetensors"):
        path.rename(path.with_suffix(".bin"))
    with pytest.raises(InputError, match="pickled weights"):
        read_linear(tmp_path, A)


@pytest.mark.parametrize("split", ["n", "k"])
def test_a_rank_allocates_only_for_its_share(tmp_path, split):
    tensors = {"wo.weight_packed": np.ones((8192, 512), np.int32)}
    tensors["wo.weight_scale"] = np.ones((8192, 32), np.float16)
    save(tmp_path, tensors, stored.ct_settings({"num_bits": 4, "group_size": 128}))
    tracemalloc.start()
    read_linear(tmp_path, "wo", tp=64 if split == "n" else 16, rank=3, split=split)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensors["wo.weight_packed"].nbytes / 4


def test_no_framework_is_imported(tmp_path, rng):
    written(tmp_path, rng)
    code = (
        "import sys, paddle_tune.checkpoint as c; c.read_linear(*sys.argv[1:]); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path, A], text=True).split()
    assert "safetensors" in modules and not {"torch", "paddle"} & set(modules)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from("nk"), st.integers(1, 4), st.tuples(*[st.integers(1, 3)] * 3), st.data())
def test_a_shard_is_the_packed_slice(split, parts, sizes, data):
    experts, n, k = sizes[0], 16 * parts * sizes[1], 16 * parts * sizes[2]
    index = data.draw(st.integers(0, parts - 1))
    q = np.random.default_rng(0).integers(-8, 8, (experts, k, n), np.int8)
    stack = np.stack([reference.pack_int4(it) for it in q])
    expected = [reference.pack_int4(np.split(it, parts, "kn".index(split))[index]) for it in q]
    np.testing.assert_array_equal(shard_int4(stack, split, parts, index), expected)
    shard = shard_int4(stack[0], split, parts, index)
    np.testing.assert_array_equal(shard, expected[0])
    assert shard.flags.c_contiguous


def test_a_bad_shard_is_refused():
    weight = np.zeros((16, 64), np.int8)
    for arguments, cause in [
        ((weight, "n", 4, 0), "parts=4 does not cut N=32"),
        ((weight, "k", 10**30, 0), "does not cut K=64 into multiples of 16; parts=4 does"),
        ((weight, "k", 2, 2), "index is 2"),
        ((weight, 1, 2, 0), "split is 1"),
        ((weight[:4], "k", 2, 0), r"\[4, 64\]"),
    ]:
        with pytest.raises(ValueError, match=cause):
            shard_int4(*arguments)
    with pytest.raises(TypeError, match="float32"):
        shard_int4(weight.astype(np.float32), "n", 1, 0)
