"""What the loader does not understand is an error that names it, and `shapes` says the same."""

import json
import os
import re
import time
from functools import partial

import checkpoint_files as stored
import numpy as np
import pytest
from checkpoint_files import layers, plain_values, save
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_tune.checkpoint import Checkpoint, plain_experts, plain_linear
from paddle_tune.checkpoint.patterns import Patterns
from paddle_tune.errors import InputError
from paddle_tune.models import load_model, quantized_layers

LAYER = "model.layers.0"
O_PROJ, MLP = f"{LAYER}.self_attn.o_proj", f"{LAYER}.mlp"
QKV = [f"{LAYER}.self_attn.{it}_proj" for it in "qkv"]
MODEL = {
    "model_type": "qwen3_moe",
    "hidden_size": 128,
    "num_attention_heads": 4,
    "vocab_size": 64,
    "num_hidden_layers": 1,
    "num_experts": 4,
    "moe_intermediate_size": 128,
}
CT, GPTQ = stored.compressed_tensors, stored.gptq
ONE = np.ones(1, np.float32)


def model(rng, writer=CT):
    roles = ("gate", "up", "down")
    experts = [f"{MLP}.experts.{e}.{it}_proj" for e in range(4) for it in roles]
    return layers(writer, rng, dict.fromkeys([*QKV, O_PROJ, *experts], (128, 128)))


def verdicts(folder, tp=1):
    """The loader's errors, after a check that `shapes` refuses and sizes the same layers."""
    readers = {
        "qkv_proj": lambda: plain_linear(folder, QKV, tp=tp),
        "o_proj": lambda: plain_linear(folder, O_PROJ, tp=tp, split="k"),
        "experts.down_proj": lambda: plain_experts(folder, MLP, tp=tp).down,
    }
    listed, errors = quantized_layers(load_model(folder), tp), []
    for name, read in readers.items():
        (layer,) = (it for it in listed if name in it.name.split("+"))
        try:
            weights = read()
        except InputError as error:
            errors.append(str(error))
            assert layer.variant.problem and not layer.supported
        else:
            assert layer.supported
            assert (layer.variant, layer.n, layer.k) == (weights.variant, weights.n, weights.k)
    return "\n".join(errors)


@pytest.mark.parametrize("writer", [CT, stored.awq, stored.mxfp4, stored.fp8_block, stored.nvfp4])
def test_shapes_lists_what_the_loader_gives(tmp_path, rng, writer):
    tensors, _, quantization = model(rng, writer)
    save(tmp_path, tensors, quantization, **MODEL | {"num_attention_heads": 16})
    assert not any(verdicts(tmp_path, tp) for tp in (1, 4, 16))


@pytest.mark.parametrize(
    ("writer", "tensor"),
    [
        (CT, f"{O_PROJ}.weight_global_scale"),
        (CT, f"{O_PROJ}.weight_scale_2"),
        (CT, f"{O_PROJ}.weight"),
        (CT, f"{O_PROJ}.u_input.weight"),
        (GPTQ, f"{O_PROJ}.lora_A.weight"),
        (GPTQ, f"{O_PROJ}.input_scale"),
        (stored.awq, f"{O_PROJ}.g_idx"),
        (stored.nvfp4, f"{O_PROJ}.weight_scale_2"),
        (stored.fp8_block, f"{O_PROJ}.weight_scale"),
        (stored.mxfp4, f"{O_PROJ}.weight_zero_point"),
        (CT, f"{MLP}.experts.3.up_proj.correction"),
        (stored.awq, f"{MLP}.experts.2.act_fn.scales"),
        (CT, f"{MLP}.experts.post_norm.weight"),
    ],
)
def test_a_tensor_that_is_not_applied(tmp_path, rng, writer, tensor):
    tensors, _, quantization = model(rng, writer)
    assert f"the tensor {tensor}," in verdicts(
        save(tmp_path, tensors | {tensor: ONE}, quantization, **MODEL)
    )


def test_scalars_for_rounding_are_harmless_and_vectors_are_not(tmp_path, rng):
    tensors, _, quantization = model(rng)
    tensors |= {f"{QKV[1]}.{it}": ONE for it in ("k_scale", "input_scale", "input_zero_point")}
    assert not verdicts(save(tmp_path, tensors, quantization, **MODEL))
    tensors[f"{QKV[1]}.input_scale"] = np.ones(128, np.float32)
    assert "input_scale" in verdicts(save(tmp_path, tensors, quantization, **MODEL))


def test_a_quantised_head_is_listed_as_the_loader_pads_it(tmp_path, rng):
    tensors, _, quantization = model(rng)
    tensors |= layers(CT, rng, {"lm_head": (72, 128)})[0]
    save(tmp_path, tensors, quantization, **MODEL | {"vocab_size": 72})
    head, read = (
        quantized_layers(load_model(tmp_path), 2)[-1],
        plain_linear(tmp_path, "lm_head", tp=2),
    )
    assert (head.name, head.kind, head.n, head.variant) == ("lm_head", "dense", 48, read.variant)
    assert (read.n, read.out_features) == (48, 36)


def test_a_refused_layer_of_any_name_is_listed(tmp_path, rng):
    tensors, _, quantization = model(rng)
    tensors |= layers(CT, rng, {f"{LAYER}.mixer": (16, 128)})[0] | {f"{LAYER}.mixer.shift": ONE}
    last = quantized_layers(load_model(save(tmp_path, tensors, quantization, **MODEL)))[-1]
    assert last.name == "model.layers.*.mixer" and "mixer.shift" in last.problem


GROUP = ("config_groups", "group_0")


@pytest.mark.parametrize(
    ("writer", "place", "key", "value"),
    [
        (GPTQ, (), "rotation", "hadamard"),
        (GPTQ, (), "adapter", {"name": "lora", "rank": 8}),
        (GPTQ, (), "meta", {"rotation": "hadamard"}),
        (GPTQ, (), "format", "gptq_v2"),
        (GPTQ, (), "is_marlin_format", True),
        (GPTQ, (), "dynamic", {"+:.*o_proj": {"online_hadamard": 64}}),
        (stored.awq, (), "signed", False),
        (stored.auto_round, (), "super_group_size", 8),
        (stored.modelopt, (), "lora_rank", 32),
        (stored.modelopt, (), "has_zero_point", True),
        (stored.fp8_block, (), "smooth_input", True),
        (CT, (), "sparsity_config", {"format": "sparse-24-bitmask"}),
        (CT, (), "transform_config", {"config_groups": {"r": {"apply": [{"location": "q_attn"}]}}}),
        (CT, GROUP, "format", "marlin-24"),
        (CT, GROUP, "codebook", "nf4"),
        (CT, (*GROUP, "weights"), "sub_block_structure", [1, 16]),
    ],
)
def test_a_setting_that_is_not_applied(tmp_path, rng, writer, place, key, value):
    tensors, _, quantization = model(rng, writer)
    section = quantization
    for name in place:
        section = section[name]
    section[key] = value
    named = {"dynamic": "online_hadamard", "meta": "rotation"}.get(key, key)
    assert named in verdicts(save(tmp_path, tensors, quantization, **MODEL))
    (tmp_path / "model.safetensors").unlink()
    assert any(named in it.problem for it in quantized_layers(load_model(tmp_path)))


def test_settings_of_calibration_are_harmless_and_gptqs_own_file_counts(tmp_path, rng):
    tensors, _, quantization = model(rng, GPTQ)
    usual = {"damp_percent": 0.1, "meta": {"quantizer": ["x"]}, "rotation": None, "adapter": False}
    assert not verdicts(save(tmp_path, tensors, quantization | usual, **MODEL))
    (tmp_path / "quantize_config.json").write_text(json.dumps({"rotation": "random"}))
    assert "'rotation': 'random'" in verdicts(tmp_path)


@pytest.mark.parametrize("kind", ["ignored", "8 bits", "32 a group", "missing"])
def test_expert_0_does_not_stand_for_all(tmp_path, rng, kind):
    tensors, _, quantization = model(rng, partial(GPTQ, groupsize=128))
    odd = f"{MLP}.experts.3.down_proj"
    tensors = {name: it for name, it in tensors.items() if odd not in name}
    changes = {"bits": 8} if kind == "8 bits" else {"group_size": 32}
    if kind == "ignored":
        tensors[f"{odd}.weight"] = np.ones((128, 128), np.float16)
    elif kind != "missing":
        options = {"groupsize": changes.get("group_size", 128), "bits": changes.get("bits", 4)}
        tensors |= layers(partial(GPTQ, **options), rng, {odd: (128, 128)})[0]
    quantization["dynamic"] = {("-:" if kind == "ignored" else "+:") + odd: changes}
    assert bool(verdicts(save(tmp_path, tensors, quantization, **MODEL))) == (kind != "32 a group")
    (tmp_path / "model.safetensors").unlink()
    (layer,) = (
        it for it in quantized_layers(load_model(tmp_path)) if it.name.endswith("s.down_proj")
    )
    assert layer.variant.name == ("unsupported" if kind in ("ignored", "8 bits") else "int4.g32")


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"model_type": "llama4_text"}, "weights an expert's input"),
        ({"model_type": "longcat_flash", "zero_expert_num": 2}, "no weights"),
        ({"model_type": "novel"}, "experts of the family 'novel'"),
        ({"model_type": None, "architectures": ["Novel"]}, "experts of the family 'Novel'"),
        ({"hidden_act": "situ"}, "activation is 'situ'"),
    ],
)
def test_experts_run_only_where_their_structure_is_known(tmp_path, rng, config, said):
    tensors, _, quantization = model(rng)
    assert said in verdicts(save(tmp_path, tensors, quantization, **MODEL | config))
    stated = {"paddle_tune": {"family": "mixtral"}, "hidden_act": "silu"}
    assert not verdicts(save(tmp_path, tensors, quantization, **MODEL | config | stated))


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({"model_type": "gemma4_text"}, "gelu_tanh"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_activation": "gelu_pytorch_tanh"}, "gelu_tanh"),
    ],
)
def test_experts_gated_by_gelu(tmp_path, rng, config, activation):
    tensors, _, quantization = model(rng)
    assert (
        plain_experts(save(tmp_path, tensors, quantization, **config), MLP).activation == activation
    )


HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
GLM = {"num_attention_heads": 4, "multi_query_attention": True, "multi_query_group_num": 2}
GLM["kv_channels"] = 32
HALVES, BY_ROLE = np.r_[96:128, 224:256], np.r_[96:128, 160:192, 224:256]


@pytest.mark.parametrize(
    ("family", "name", "config", "rows"),
    [
        ("phi3", "gate_up_proj", {}, HALVES),
        (None, "gate_up_proj", {}, HALVES),
        ("chatglm", "dense_h_to_4h", {}, HALVES),
        ("novel", "in_proj", {"paddle_tune": {"fused": {"in_proj": [1, 1]}}}, HALVES),
        ("novel", "gate_up_proj", {"paddle_tune": {"family": "phi3"}}, HALVES),
        ("phi3", "qkv_proj", HEADS, BY_ROLE),
        ("chatglm", "query_key_value", GLM, BY_ROLE),
        ("gpt_neox", "query_key_value", {"num_attention_heads": 4}, np.r_[192:256]),
        ("novel", "q_proj", {}, np.r_[192:256]),
        *((it, "in_proj", {}, None) for it in ("novel", "llama", None)),
        *(("novel", it, HEADS, None) for it in ("gate_up_proj", "qkv_proj", "fc1", "up_proj")),
        ("mpt", "Wqkv", {"n_heads": 4}, None),  # Its sizes do not fit the config's heads.
        ("gpt_oss", "gate_up_proj", {}, None),
    ],
)
def test_a_layer_is_split_only_where_its_structure_is_known(rng, family, name, config, rows):
    name = f"{MLP}.{name}"
    tensors, w, quantization = layers(CT, rng, {name: (256, 64), f"{MLP}.down_proj": (64, 128)})
    config = config | {"model_type": family, "quantization_config": quantization}
    checkpoint = Checkpoint.from_config(config).holding(tensors)
    np.testing.assert_array_equal(plain_values(plain_linear(checkpoint, name)), w[name])
    if rows is None:
        with pytest.raises(InputError, match=f"{name}: .*does not know which projections"):
            plain_linear(checkpoint, name, tp=4, rank=3)
    else:
        last = plain_linear(checkpoint, name, tp=4, rank=3)
        np.testing.assert_array_equal(plain_values(last), w[name][rows])


def test_shapes_refuses_the_split_of_an_unknown_layer(tmp_path, rng):
    tensors, _, quantization = layers(CT, rng, {f"{MLP}.in_proj": (512, 128)})
    config = MODEL | {"model_type": "novel", "num_experts": 0, "intermediate_size": 256}
    folder = save(tmp_path, tensors, quantization, **config)
    for tp, refused in (1, []), (2, ["gate_up_proj"]):
        assert [it.name for it in quantized_layers(load_model(folder), tp) if it.problem] == refused


NAME = "model.layers.11.mlp.gate_proj"
CT_SETTINGS = stored.ct_settings({"num_bits": 4})


@pytest.mark.parametrize(
    ("quantization", "key", "matching", "others"),
    [
        (
            CT_SETTINGS,
            "ignore",
            [NAME, "re:.*gate", "Linear"],
            ["gate_proj", "model.layers.11", "*"],
        ),
        ({"quant_method": "awq"}, "modules_to_not_convert", ["gate", "layers.1"], [".*", "up"]),
        (
            {"quant_method": "modelopt", "quant_algo": "FP8"},
            "exclude_modules",
            [NAME, "model.layers.1*", "*.mlp.*"],
            ["gate_proj", "model.layers.11", "*mlp.gate"],
        ),
        (
            {"quant_method": "fp8"},
            "modules_to_not_convert",
            ["model.layers.11", "model.layers.*.mlp", "proj"],
            ["model.layers.1", "mlp", "model.layers.11.mlp.gate"],
        ),
        ({"quant_method": "fp8"}, "ignored_layers", [NAME], ["model.layers.11", "gate_proj"]),
        ({"quant_method": "gptq"}, "modules_in_block_to_quantize", [["o_proj"]], [["gate_proj"]]),
    ],
)
def test_an_ignore_list_matches_as_its_tool_does(quantization, key, matching, others):
    for entry in matching + others:
        checkpoint = Checkpoint.from_config({"quantization_config": quantization | {key: [entry]}})
        assert (checkpoint.variant(NAME).format == "unquantized") == (entry in matching), entry


PIECES = [
    "1",
    "2",
    "12",
    ".",
    r"\.",
    ".*",
    "a",
    "(1|2)",
    "[12]",
    "1?",
    "2*",
    "1+",
    "1{2}",
    "|",
    r"\d",
]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.sampled_from(PIECES), max_size=5).map("".join), max_size=6),
    st.text("12.a", max_size=7),
)
def test_patterns_find_the_entry_that_a_scan_finds(entries, name):
    expected = next((i for i, it in enumerate(entries) if re.match(it, name)), None)
    assert Patterns.regexes(entries, "").first(name) == expected


def test_the_patterns_that_are_tried_do_not_grow_with_the_layers():
    def tries(count):
        names = [f"model.layers.{i}.mlp.experts.{e}.w1" for i in range(count) for e in range(32)]
        tried = []
        patterns = Patterns(map(re.escape, names), lambda entry, name: tried.append(entry))
        assert not any(name in patterns for name in names)
        return len(tried) / len(names)

    assert tries(94) < 1.5 * tries(24) < 15


def test_an_old_index_beside_a_new_file(tmp_path, rng):
    old, _, quantization = model(rng)
    save(tmp_path, old, quantization, shards=2)
    new, w, _ = model(rng)
    assert "was saved twice" in verdicts(save(tmp_path, new, quantization, **MODEL))
    for shard in tmp_path.glob("model-*"):
        shard.rename(shard.with_name("._" + shard.name))
    np.testing.assert_array_equal(plain_values(plain_linear(tmp_path, O_PROJ)), w[O_PROJ])


def test_an_index_beside_another_save_under_other_names(tmp_path, rng):
    (old, _, quantization), (new, weights, _) = model(rng), model(rng)
    save(tmp_path, old, quantization, shards=3, **MODEL)
    save(tmp_path, new, quantization, shards=2, index=False, **MODEL)
    with pytest.raises(InputError, match=r"saved twice: model-00001-of-00002.* the older save"):
        plain_linear(tmp_path, O_PROJ)
    save(tmp_path, new, quantization, shards=2, **MODEL)
    for leftover in tmp_path.glob("*-of-00003.safetensors"):
        os.utime(leftover, (0, 0))
    assert (plain_values(plain_linear(tmp_path, O_PROJ)) == weights[O_PROJ]).all()


@pytest.mark.parametrize(
    ("writer", "file", "more", "said"),
    [
        (GPTQ, "quantize_config.json", {"checkpoint_format": "gptq_v2"}, "keep the right one"),
        (stored.awq, "quantize_config.json", {"rotation": "hadamard"}, "rotation"),
        (stored.auto_round, "quantization_config.json", {"rotation": "hadamard"}, "rotation"),
    ],
)
def test_a_second_file_of_settings(tmp_path, rng, writer, file, more, said):
    tensors, _, quantization = model(rng, writer)
    save(tmp_path, tensors, quantization, **MODEL)
    (tmp_path / file).write_text(json.dumps(quantization | more))
    with pytest.raises(InputError, match=said):
        plain_linear(tmp_path, O_PROJ)


def test_a_tensor_that_is_joined_to_the_layers_name_by_an_underscore(tmp_path, rng):
    tensors, _, quantization = model(rng)
    tensors[f"{O_PROJ}_norm.weight"] = ONE  # Another module's.
    assert not verdicts(save(tmp_path, tensors, quantization, **MODEL))
    tensors[f"{O_PROJ}_bias"] = np.ones(128, np.float32)
    assert f"{O_PROJ}_bias" in verdicts(save(tmp_path, tensors, quantization, **MODEL))


@pytest.mark.parametrize("key", ["moe_hidden_act", "mlp_hidden_act", "activation"])
def test_an_activation_under_another_key(tmp_path, rng, key):
    tensors, _, quantization = model(rng)
    assert "relu2" in verdicts(save(tmp_path, tensors, quantization, **MODEL, **{key: "relu2"}))


def test_a_shard_whose_zero_tail_is_just_the_zero_points(tmp_path, rng):
    tensors, _, quantization = layers(stored.awq, rng, {O_PROJ: (128, 128)})
    tensors[f"{O_PROJ}.qzeros"][:] = 0
    with pytest.raises(InputError, match=r"only zeros from .*qzeros"):
        plain_linear(save(tmp_path, tensors, quantization, shards=3), O_PROJ)


def test_a_tensor_that_the_index_lacks(tmp_path, rng):
    tensors, _, quantization = model(rng)
    save(tmp_path, tensors | {f"{O_PROJ}.bias": np.ones(128, np.float16)}, quantization, shards=2)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("o_proj.bias", "other.bias"))
    with pytest.raises(InputError, match="o_proj.bias, which the index lacks"):
        plain_linear(tmp_path, O_PROJ)


@pytest.mark.parametrize("file", ["config.json", "model-00002-of-00002.safetensors"])
def test_a_checkpoint_kept_across_a_save(tmp_path, rng, file, monkeypatch):
    monkeypatch.setattr("paddle_tune.checkpoint.folder._LEAST_KEPT_TENSORS", 0)
    tensors, _, quantization = model(rng)
    kept = Checkpoint(save(tmp_path, tensors, quantization, shards=2))
    for source in kept, tmp_path:
        plain_linear(source, O_PROJ)
    time.sleep(0.02)  # Past the file system's tick.
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes())
    with pytest.raises(InputError, match=f"{file} has changed"):
        plain_linear(kept, O_PROJ)
    tensors, w, _ = model(rng)
    save(tmp_path, tensors, quantization, shards=2)
    np.testing.assert_array_equal(plain_values(plain_linear(tmp_path, O_PROJ)), w[O_PROJ])


@pytest.mark.parametrize("writer", [GPTQ, stored.mxfp4, stored.fp8_block])
@pytest.mark.parametrize("lost", [12, 3000, 40000])
def test_a_shard_whose_tail_is_zeros(tmp_path, rng, writer, lost):
    tensors, _, quantization = model(rng, writer)
    shard = save(tmp_path, tensors, quantization, **MODEL) / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-lost] + bytes(lost))
    assert "interrupted download" in verdicts(tmp_path)


def test_zeros_that_are_a_models_own_and_scales_that_cannot_be(tmp_path, rng):
    tensors, _, quantization = model(rng, stored.modelopt)
    tensors[f"{QKV[2]}.weight"][-1] = 0  # The file's last tensor.
    assert "allow_zero_tail" in verdicts(save(tmp_path, tensors, quantization, **MODEL))
    config = MODEL | {"paddle_tune": {"allow_zero_tail": True}}
    assert not verdicts(save(tmp_path, tensors, quantization, **config))
    tensors[f"{MLP}.experts.1.up_proj.weight_scale"][:] = 0
    assert "scales are all zero" in verdicts(save(tmp_path, tensors, quantization, **config))


def test_a_shard_that_may_not_be_read_is_not_called_damaged(tmp_path, rng, monkeypatch):
    tensors, _, quantization = model(rng)
    save(tmp_path, tensors, quantization, **MODEL)
    # No mode keeps root from reading.
    monkeypatch.setattr("os.access", lambda path, mode: not str(path).endswith(".safetensors"))
    with pytest.raises(InputError, match="may not read the shard .*; change its permissions"):
        plain_linear(tmp_path, O_PROJ)


def test_lfs_pointers_and_cache_entries(tmp_path, rng):
    tensors, _, quantization = model(rng)
    (tmp_path / "snapshots").mkdir()
    first = save(tmp_path / "snapshots" / "a1", tensors, quantization, **MODEL)
    assert not verdicts(tmp_path)
    save(tmp_path / "snapshots" / "b2", tensors, quantization, **MODEL)
    with pytest.raises(InputError, match="cache entry with 2 snapshots"):
        Checkpoint(tmp_path)
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs" / "main").write_text("a1\n")
    (first / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="a1/model.safetensors is only a Git LFS pointer"):
        plain_linear(tmp_path, O_PROJ)
    assert all(it.supported for it in quantized_layers(load_model(tmp_path)))
