import json

import pytest
from command_line import ROOT, SAMPLE, SPELLINGS, TINY_MODEL, refusal, run, write_json
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_tune.errors import InputError
from paddle_tune.models import load_model
from paddle_tune.tuning.startup import ensure_tuned

PUBLISHED = ROOT.parent / "shared" / "models"
NEWER = ROOT.parent / "shared" / "more-models"

# Each family's own keys on a small model, and its shapes at tp=2, worked out by hand.
ATTENTION = "64x64 64x32"
MLP = "96x64 64x48"
LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 64}
DEEPSEEK_MOE = {"n_routed_experts": 16, "moe_intermediate_size": 160, "first_k_dense_replace": 1}
QWEN_MOE = {"num_experts": 16, "moe_intermediate_size": 160, "decoder_sparse_step": 1}
ERNIE_MOE = {"moe_num_experts": 16, "moe_intermediate_size": 160, "moe_layer_start_index": 1}
EXPERTS = "16:160x64 16:64x80"
ONE_SHARED, TWO_SHARED = "160x64 64x80", "320x64 64x160"
FAMILIES = {
    "llama, mistral, qwen2": ({"hidden_act": "silu"}, f"{ATTENTION} {MLP}"),
    "an unknown architecture": ({"architectures": ["Novel"]}, f"{ATTENTION} {MLP}"),
    "no key-value heads": ({"num_key_value_heads": None}, "96x64 64x32 64x48"),
    "qwen3, glm4, dense ernie": ({"head_dim": 128}, f"512x64 64x256 {MLP}"),
    "qwen": ({"model_type": "qwen", "intermediate_size": 192}, f"{ATTENTION} {MLP}"),
    "gemma": ({"hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6}, f"{ATTENTION} {MLP}"),
    "starcoder2": ({"hidden_act": "gelu_pytorch_tanh"}, f"{ATTENTION} 48x64 64x48"),
    "chatglm": (
        dict.fromkeys(("intermediate_size", "num_key_value_heads", "vocab_size"))
        | {"ffn_hidden_size": 96, "kv_channels": 32, "padded_vocab_size": 256}
        | {"multi_query_attention": True, "multi_query_group_num": 1},
        f"128x64 64x64 {MLP}",
    ),
    "gpt2": (
        dict.fromkeys(TINY_MODEL) | {"n_embd": 64, "n_head": 4, "n_inner": None, "vocab_size": 250},
        "96x64 64x32 128x64 64x128",
    ),
    "mixtral": ({"num_local_experts": 8}, f"{ATTENTION} 8:96x64 8:64x48"),
    "qwen2 moe": (
        QWEN_MOE | {"shared_expert_intermediate_size": 320},
        f"{ATTENTION} {TWO_SHARED} {EXPERTS}",
    ),
    "qwen3 moe": (QWEN_MOE | {"mlp_only_layers": []}, f"{ATTENTION} {EXPERTS}"),
    "listed dense layers": (QWEN_MOE | {"mlp_only_layers": [0]}, f"{ATTENTION} {MLP} {EXPERTS}"),
    "alternate layers": (QWEN_MOE | {"decoder_sparse_step": 2}, f"{ATTENTION} {MLP} {EXPERTS}"),
    "qwen3 next": (
        QWEN_MOE
        | {"model_type": "qwen3_next", "linear_num_key_heads": 2, "linear_key_head_dim": 16}
        | {"linear_num_value_heads": 4, "linear_value_head_dim": 64},
        f"96x64 64x32 288x64 4x64 64x128 {EXPERTS}",
    ),
    "minimax m3": (
        {"num_local_experts": 16, "intermediate_size": 160, "dense_intermediate_size": 96}
        | {"moe_layer_freq": [0, 1], "layer_types": ["full_attention", "indexed_attention"]}
        | {"index_n_heads": 2, "index_head_dim": 48},
        f"64x64 160x64 64x32 {MLP} {EXPERTS}",
    ),
    "lfm2": (
        {"model_type": "lfm2", "block_ff_dim": 200, "block_multiple_of": 80, "conv_L_cache": 3}
        | {"block_ffn_dim_multiplier": 1.0, "layer_types": ["conv", "full_attention"]},
        f"{ATTENTION} 96x64 160x64 64x80",
    ),
    "ernie moe": (
        ERNIE_MOE | {"moe_num_shared_experts": 2, "moe_layer_end_index": -1},
        f"{ATTENTION} {MLP} {TWO_SHARED} {EXPERTS}",
    ),
    "ernie vl": (
        {"moe_num_experts": [16, 16], "moe_intermediate_size": [160, 32]}
        | {"moe_layer_start_index": [1, 1], "moe_num_shared_experts": 2}
        | {"vision_config": {"hidden_size": 1280}},
        f"{ATTENTION} {MLP} {TWO_SHARED} {EXPERTS} 16:32x64 16:64x16",
    ),
    "ernie vl, as transformers saves it": (
        {"text_config": {"moe_num_experts": 16, "moe_intermediate_size": [160, 32]}}
        | {"mlp_layer_types": ["dense", "sparse"]},
        f"{ATTENTION} {MLP} {EXPERTS} 16:32x64 16:64x16",
    ),
    "glm 4.5": (
        DEEPSEEK_MOE | {"n_shared_experts": 1},
        f"{ATTENTION} {MLP} {ONE_SHARED} {EXPERTS}",
    ),
    "deepseek v2 lite": (
        LATENT | DEEPSEEK_MOE | {"q_lora_rank": None, "n_shared_experts": 2},
        f"96x64 48x64 192x32 64x128 64x48 {TWO_SHARED} {EXPERTS}",
    ),
    "deepseek v2 and v3": (
        LATENT | DEEPSEEK_MOE | {"q_lora_rank": 80, "n_shared_experts": 1},
        f"128x64 96x80 192x32 64x128 {MLP} {ONE_SHARED} {EXPERTS}",
    ),
    "deepseek v3.2": (
        LATENT | {"q_lora_rank": 80, "index_n_heads": 2, "index_head_dim": 16},
        f"128x64 96x80 192x32 64x128 32x80 16x64 {MLP}",
    ),
    "llama 4": (
        {"model_type": "llama4_text", "num_local_experts": 16, "intermediate_size": 160}
        | {"intermediate_size_mlp": 96, "interleave_moe_layer_step": 2},
        f"{ATTENTION} {MLP} {ONE_SHARED} {EXPERTS}",
    ),
    "nested": (
        {"hidden_size": 2048, "thinker_config": {"text_config": TINY_MODEL}},
        f"{ATTENTION} {MLP}",
    ),
}


@pytest.fixture
def model(tmp_path):
    return lambda **fields: write_json(tmp_path / "config.json", TINY_MODEL | fields)


def shapes(path, *flags):
    status, out, err = run("shapes", "--model", path, "--json", *flags)
    assert status == 0, err
    return json.loads(out)


def summary(rows):
    return " ".join(
        f"{row['experts']}:" * bool(row["experts"]) + f"{row['n']}x{row['k']}"
        for row in rows
        if row["kind"] in ("dense", "expert")
    )


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published configs are not here")
def test_published_models():
    for name, by_tp in json.loads((PUBLISHED / "expected.json").read_text()).items():
        for tp, expected in by_tp.items():
            rows = shapes(PUBLISHED / name, "--tp", tp.removeprefix("tp"))
            pairs = {
                kind: [[row["n"], row["k"]] for row in rows if row["kind"] == kind]
                for kind in ("dense", "expert", "lm_head")
            }
            assert expected == {
                "dense": pairs["dense"],
                "experts": pairs["expert"],
                "num_experts": max(row["experts"] for row in rows),
                "lm_head": pairs["lm_head"][0],
            }, (name, tp)


@pytest.mark.skipif(not NEWER.is_dir(), reason="the published configs are not here")
@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("MiniMax-M3", "24576x6144 6144x12288 9216x6144 9856x6144", ""),
        ("Qwen3-Next-80B", "64x2048", ""),
        ("qwen4_text", "9216x2048 4352x2048 320x8192", "5120x2048"),
        ("lfm2", "16384x2560 2560x8192", "2560x12288"),
        ("kimi_linear", "4096x2304 4096x128", ""),
        ("Kimi-K2.5", "384:4096x7168", ""),
        ("gpt-oss-20b", "32:5760x2880", ""),
    ],
)
def test_newer_published_models(name, present, absent):
    status, out, err = run("shapes", "--model", NEWER / name, "--json")
    listed = summary(json.loads(out)).split()
    assert (status, err) == (0, "")
    assert set(present.split()) <= set(listed) and absent not in listed


@pytest.mark.parametrize("naming", [{"model_type": "novel"}, {"architectures": ["novel"]}])
def test_an_unchecked_family_is_called_a_guess(model, naming, capsys):
    load_model(model(model_type="llama"))
    assert capsys.readouterr().err == ""
    load_model(model(**naming))
    err = capsys.readouterr().err
    assert err.startswith("the shapes are a guess") and "'novel'" in err


def test_everything_that_takes_a_model_passes_the_guess_on(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path = model(model_type="novel", **QWEN_MOE)
    for words in (
        ["shapes"],
        ["deepgemm-config"],
        ["verify", SAMPLE],
        *([command, "--dry-run"] for command in ("fp8int4", "grouped", "pretune")),
    ):
        assert run(*words, "--model", path).err.count("are a guess") == 1, words
    ensure_tuned(path, budget=0, device="cpu")
    assert "are a guess" in capsys.readouterr().err


@pytest.mark.parametrize("family", FAMILIES)
def test_families(model, family):
    fields, expected = FAMILIES[family]
    rows = shapes(model(**fields), "--tp", 2)
    assert summary(rows) == expected
    assert (rows[-1]["kind"], rows[-1]["n"], rows[-1]["k"]) == ("lm_head", 128, 64)


def test_key_value_heads_are_replicated(model):
    assert shapes(model(), "--tp", 4)[0]["n"] == 3 * 16


def test_expert_parallelism_keeps_experts_whole(model):
    rows = shapes(model(**QWEN_MOE), "--tp", 2, "--ep", 8)
    assert summary(rows) == f"{ATTENTION} 2:320x64 2:64x160"
    assert [(row["n"], row["k"]) for row in rows if row["kind"] == "router"] == [(16, 64)]


def test_a_router_of_any_width_is_not_called_unsupported(model):
    rows = shapes(model(**QWEN_MOE | {"num_experts": 60}))
    assert [(row["n"], row["supported"]) for row in rows if row["kind"] == "router"] == [(60, True)]


def test_an_unsupported_layer_is_named_with_a_tp_that_works(model):
    path = model(hidden_size=2048, num_attention_heads=16, intermediate_size=10944)
    status, out, err = run("shapes", "--model", path, "--tp", 8)
    assert (status, [line.split()[0] for line in out.splitlines() if line.endswith("no")]) == (
        0,
        ["down_proj"],
    )
    assert err.startswith("K=1368 (layer down_proj, tp=8) is not a multiple of 16; tp=4 gives 2736")
    assert "no TP size" in run("shapes", "--model", model(intermediate_size=100)).err


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_reads_as_the_clean_file(model, spelling):
    path = model()
    clean = shapes(path)
    path.write_bytes(SPELLINGS[spelling](TINY_MODEL))
    assert shapes(path.parent) == clean


@pytest.mark.parametrize(
    ("fields", "flags", "cause"),
    [
        *(({key: None}, [], key) for key in TINY_MODEL if key != "num_key_value_heads"),
        *(({"hidden_size": bad}, [], "hidden_size is") for bad in (0, 1.5, 1e12, True, [64], "x")),
        ({"hidden_size": 66}, [], "head_dim"),
        ({"kv_lora_rank": 32}, [], "qk_nope_head_dim"),
        ({"moe_num_experts": 8}, [], "moe_intermediate_size"),
        ({"moe_intermediate_size": 32}, [], "num_experts"),
        ({"moe_num_experts": [2, 2], "moe_intermediate_size": [1, 2, 3]}, [], "one length"),
        ({"mamba_d_state": 16}, [], "state-space"),
        ({}, ["--tp", 8], "4 attention heads; it takes tp=1, 2, 4"),
        ({"num_attention_heads": 6, "head_dim": 16}, ["--tp", 3], "2 key-value heads"),
        ({"intermediate_size": 98}, ["--tp", 4], "98 intermediate"),
        (QWEN_MOE, ["--ep", 3], "16 experts"),
        ({}, ["--tp", 0], "--tp"),
    ],
)
def test_a_bad_model_is_refused_with_the_cause(model, fields, flags, cause):
    assert cause in refusal("shapes", "--model", model(**fields), *flags)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{}", "hidden_size"), ("[]", "object"), ('{\n"a": 1,\n', "line 3"), (" " * 2**24, "8 MiB")],
    ids=range(4),
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    assert cause in refusal("shapes", "--model", tmp_path)


def test_a_missing_model(tmp_path):
    assert "no config.json" in refusal("shapes", "--model", tmp_path)
    assert "unknown model 'nonesuch'" in refusal("shapes", "--model", "nonesuch")


KEYS = sorted({key for fields, _ in FAMILIES.values() for key in TINY_MODEL | fields})
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 64) | st.floats() | st.text(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2)
    ),
    max_leaves=3,
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(list(FAMILIES)), st.dictionaries(st.sampled_from(KEYS), values, max_size=3))
def test_any_field_gives_shapes_or_an_input_error(tmp_path_factory, family, changes):
    path = tmp_path_factory.getbasetemp() / "any_field.json"
    try:
        layers = load_model(write_json(path, TINY_MODEL | FAMILIES[family][0] | changes)).layers(2)
    except InputError:
        return
    for layer in layers:
        assert min(layer.n, layer.k) > 0
        is_ours = layer.kind in ("dense", "expert")
        assert layer.supported == (not is_ours or layer.n % 16 == layer.k % 16 == 0)
