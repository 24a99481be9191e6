"""The checked families against transformers' own models, built on the meta device."""

import json

import pytest

from paddle_tune.models import load_model
from paddle_tune.models.doubts import CHECKED_FAMILIES
from paddle_tune.models.stored_shapes import disagreements

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# Published names that transformers serves with another family's classes.
SERVED_AS = {"kimi_k2": "deepseek_v3", "minimax_m3": "minimax_m3_vl_text"}

# Defaults hide mistakes, since many of their sizes are equal. No two of these products are.
SIZES = {
    **dict.fromkeys(("hidden_size", "n_embd"), 1680),
    **dict.fromkeys(("num_attention_heads", "n_head"), 20),
    **dict.fromkeys(("num_experts", "n_routed_experts", "moe_num_experts"), 24),
    **dict.fromkeys(("intermediate_size", "n_inner", "ffn_hidden_size"), 3088),
    **dict.fromkeys(("intermediate_size_mlp", "dense_intermediate_size"), 4112),
    **dict.fromkeys(("n_shared_experts", "moe_num_shared_experts", "num_shared_experts"), 3),
    "num_local_experts": 24,
    "num_key_value_heads": 5,
    "head_dim": 104,
    "vocab_size": 300032,
    "moe_intermediate_size": 592,
    "shared_expert_intermediate_size": 656,
    "q_lora_rank": 688,
    "kv_lora_rank": 304,
    "v_head_dim": 88,
    "qk_nope_head_dim": 72,
    "index_n_heads": 18,
    "index_head_dim": 136,
    "indexer_head_dim": 264,
    "hc_lowrank": 208,
    "linear_key_head_dim": 56,
    "linear_value_head_dim": 152,
    "linear_head_dim": 184,
}
FEW_LAYERS = {"num_hidden_layers": 2}
M3_LAYERS = FEW_LAYERS | {"moe_layer_freq": [0, 1]}
M3_INDEXER = {"sparse_num_index_heads": 5, "sparse_index_dim": 48, "sparse_attention_freq": [0, 1]}
FORMS = [
    ("llama", {"head_dim": 96}),
    ("deepseek_v2", {"q_lora_rank": None, "first_k_dense_replace": 1}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 8, "num_attention_heads": 32}),
    ("falcon", {"multi_query": False}),
    ("gpt_bigcode", {"multi_query": False}),
    ("qwen3_moe", {"mlp_only_layers": [1]}),
    ("llama4_text", {"interleave_moe_layer_step": 2}),
    ("lfm2", FEW_LAYERS | {"full_attn_idxs": [1], "block_ff_dim": 6656, "hidden_size": 1024}),
    ("lfm2", FEW_LAYERS | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 384}),
    ("lfm2", {"block_auto_adjust_ff_dim": False}),
    ("lfm2", {"block_ffn_dim_multiplier": 1.3}),
    ("kimi_linear", {"linear_attn_config": {"num_heads": 24, "head_dim": 80}}),
    ("minimax_m3", M3_LAYERS | {"sparse_attention_config": M3_INDEXER}),
]


def config_of(family, **changes):
    if family == "glm4_moe":  # Its defaults give no whole head size.
        changes = {"head_dim": 128} | changes
    return transformers.AutoConfig.for_model(SERVED_AS.get(family, family), **changes)


def assert_same_shapes(tmp_path, family, config, fields):
    with torch.device("meta"):
        real = transformers.AutoModelForCausalLM.from_config(config)
    matrices = {
        name.removesuffix(".weight"): tuple(parameter.shape[-2:])
        for name, parameter in real.named_parameters()
        if parameter.ndim >= 2 and not name.endswith("bias")
    }
    (tmp_path / "config.json").write_text(json.dumps(fields | {"model_type": family}))
    model = load_model(tmp_path)
    assert disagreements(model.weights, matrices) == []
    stacks = {
        len(it) for name, it in real.named_parameters() if it.ndim == 3 and "conv" not in name
    }
    assert {weight.experts for weight in model.weights} - {0} == stacks
    vocabulary, hidden = real.get_output_embeddings().weight.shape
    assert model.weights[-1].shape(tp=1) == (vocabulary + -vocabulary % 64, hidden)


def saved(config):
    return json.loads(config.to_json_string(use_diff=False))


@pytest.mark.parametrize("family", CHECKED_FAMILIES)
def test_a_checked_family(tmp_path, family):
    default = config_of(family)
    assert_same_shapes(tmp_path, family, default, saved(default))
    sizes = {key: size for key, size in SIZES.items() if key in saved(default)}
    if "kv_lora_rank" in sizes:
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
        sizes.pop("head_dim", None)
    resized = config_of(family, **sizes)
    assert_same_shapes(tmp_path, family, resized, saved(resized))


@pytest.mark.parametrize(("family", "changes"), FORMS)
def test_other_forms_as_they_are_published(tmp_path, family, changes):
    """Published files lack the keys that transformers derives."""
    fields = saved(config_of(family))
    for derived in "layer_types", "mlp_layer_types", "ffn_hidden_size":
        fields.pop(derived, None)
    if "multi_query" in fields:
        fields.pop("num_key_value_heads", None)
    config = config_of(family, **changes)
    assert_same_shapes(tmp_path, family, config, fields | changes)
