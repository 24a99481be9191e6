"""Whole models in Paddle. PaddleFormers' own loader gives the models to compare with."""

import json
import runpy
import sys

import checkpoint_files as files
import numpy as np
import pytest
from command_line import ROOT
from paddle_tensors import array, ops_that_ran, tensor
from reference import BFLOAT16, gated, relative_error
from safetensors.numpy import load_file, save_file

paddle = pytest.importorskip("paddle")
from paddle_tune import nn, ops  # noqa: E402

HIDDEN, WIDTH, KV, VOCABULARY = 128, 256, 64, 96
CONFIG = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": WIDTH}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
CONFIG |= {"head_dim": 32, "pad_token_id": 0, "eos_token_id": 2, "tie_word_embeddings": False}
ATTENTION = {"q_proj": (HIDDEN, HIDDEN), "k_proj": (KV, HIDDEN), "v_proj": (KV, HIDDEN)}
MLP = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
MOE = {"moe_num_experts": 2, "moe_k": 2, "moe_intermediate_size": WIDTH, "moe_group": "dummy"}
MOE |= {"moe_num_shared_experts": 0, "moe_layer_start_index": 0, "moe_layer_interval": 1}
MOE |= {"moe_capacity": [64] * 3, "num_nextn_predict_layers": 0}
FAMILIES = {
    "Llama": {"model_type": "llama", "tie_word_embeddings": True},
    "Ernie4_5": {"model_type": "ernie4_5"},
    "Phi3": {"model_type": "phi3"},
    "Gemma3": {"model_type": "gemma3_text", "attention_bias": True, "tie_word_embeddings": True},
    "Ernie4_5_Moe": {"model_type": "ernie4_5_moe", **MOE},
}
ON_THE_CPU = {"fuse_rms_norm": False, "apply_rope_fusion": False, "_attn_implementation": "eager"}
BLOCK = "model.layers.0"


def matrices(family):
    attention, mlp = ATTENTION, MLP
    if family == "Phi3":
        attention = {"qkv_proj": (HIDDEN + 2 * KV, HIDDEN)}
        mlp = {"gate_up_proj": (2 * WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
    if "Moe" in family:
        mlp = {f"experts.{expert}.{name}": it for expert in (0, 1) for name, it in mlp.items()}
    shapes = {f"self_attn.{name}": it for name, it in attention.items()}
    shapes |= {"self_attn.o_proj": (HIDDEN, HIDDEN)}
    return shapes | {f"mlp.{name}": it for name, it in mlp.items()}


def write(folder, rng, family, edit=len):
    """Writes an AWQ checkpoint in Hugging Face's names, and its values in `folder`/plain."""
    config = CONFIG | FAMILIES[family] | {"architectures": [f"{family}ForCausalLM"]}
    shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN), "model.norm.weight": HIDDEN}
    norms = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], HIDDEN)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = VOCABULARY, HIDDEN
    if family == "Gemma3":
        norms |= {f"{it}_feedforward_layernorm": HIDDEN for it in ("pre", "post")}
        norms |= {f"self_attn.{it}_norm": 32 for it in "qk"}
        sizes = zip("qkvo", (HIDDEN, KV, KV, HIDDEN), strict=True)
        shapes |= {f"{BLOCK}.self_attn.{it}_proj.bias": size for it, size in sizes}
    if "Moe" in family:
        shapes[f"{BLOCK}.mlp.gate.weight"] = 2, HIDDEN
        shapes[f"{BLOCK}.mlp.moe_statics.e_score_correction_bias"] = 1, 2
    shapes |= {f"{BLOCK}.{name}.weight": size for name, size in norms.items()}
    floats = {key: rng.normal(0, 0.5, shape).astype(np.float32) for key, shape in shapes.items()}
    stored = dict(floats)
    for name, shape in matrices(family).items():
        own, values, settings = files.small_awq(rng, *shape)
        stored |= {f"{BLOCK}.{name}.{part}": it for part, it in own.items()}
        floats[f"{BLOCK}.{name}.weight"] = np.ascontiguousarray(values, np.float32)
    edit(stored)
    files.save(folder, stored, settings, **config)
    (folder / "plain").mkdir()
    (folder / "plain" / "config.json").write_text(json.dumps(config))
    save_file(floats, folder / "plain" / "model.safetensors", {"format": "pt"})


@pytest.fixture
def library():
    return pytest.importorskip("paddleformers.transformers")


def own_model(library, folder, family):
    kind = getattr(library, f"{family}ForCausalLM")
    config = kind.config_class.from_pretrained(str(folder / "plain"))
    for key, value in ON_THE_CPU.items():
        setattr(config, key, value)
    model = kind.from_pretrained(str(folder / "plain"), config=config, dtype="float32")
    model.eval()
    return model


def distance(model, other):
    tokens = paddle.arange(3, 43)[None]
    found, expected = (it(tokens, return_dict=True).logits for it in (model, other))
    return float((found - expected).norm() / expected.norm())


def count(model):
    return sum(isinstance(it, nn.QuantizedLinear) for it in model.sublayers())


@pytest.mark.parametrize("family", [it for it in FAMILIES if "Moe" not in it])
def test_a_family_matches_its_dequantised_self(library, rng, tmp_path, family):
    write(tmp_path, rng, family)
    model, expected = nn.from_pretrained(tmp_path), own_model(library, tmp_path, family)
    assert count(model) >= 4
    assert distance(model, expected) < 0.02

    with pytest.raises(ValueError, match="has no save_pretrained"):
        model.save_pretrained(tmp_path / "saved")

    rounded = nn.quantize_model(own_model(library, tmp_path, family), groupsize=32)
    assert count(rounded) == count(model)
    for name, layer in expected.named_sublayers():
        if name.endswith("_proj"):
            layer.weight.set_value(ops.quantize(layer.weight.detach(), groupsize=32).dequantize())
    assert distance(rounded, expected) < 0.02


@pytest.mark.parametrize("fuse_swiglu", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_bfloat16_mlp_is_one_op_where_gate_and_up_are_one_layer(
    library, rng, tmp_path, family, fuse_swiglu
):
    write(tmp_path, rng, family)
    module = nn.from_pretrained(tmp_path, fuse_swiglu=fuse_swiglu).model.layers[0].mlp
    module = module.experts[1] if "Moe" in family else module
    if family == "Llama":
        assert type(module) is sys.modules["paddleformers.nn.mlp"].MLP
        return
    x = rng.normal(size=(9, HIDDEN)).astype(BFLOAT16)
    with ops_that_ran() as names:
        out = array(module(tensor(x)))
    assert names == ["quantized_mlp"]
    stored = load_file(tmp_path / "plain" / "model.safetensors")
    prefix = f"{BLOCK}.mlp." + "experts.1." * ("Moe" in family)
    parts = ["gate_up"] if family == "Phi3" else ["gate", "up"]
    gate_up = np.vstack([stored[f"{prefix}{it}_proj.weight"] for it in parts])
    gate = "gelu_tanh" if family == "Gemma3" and not fuse_swiglu else "silu"
    hidden = gated(x.astype(np.float64) @ gate_up.T, gate)
    assert relative_error(out, hidden @ stored[f"{prefix}down_proj.weight"].T) < 8e-3


def test_experts_are_linear_layers_beside_a_float_router(library, rng, tmp_path):
    """CPU Paddle lacks the kernels by which this model routes, so only its parts are run."""
    write(tmp_path, rng, "Ernie4_5_Moe")
    model, expected = nn.from_pretrained(tmp_path), own_model(library, tmp_path, "Ernie4_5_Moe")
    ours, theirs = (it.model.layers[0].mlp for it in (model, expected))
    assert count(ours) == 4
    np.testing.assert_array_equal(ours.gate.weight.numpy(), theirs.gate.weight.numpy())
    x = paddle.randn([5, HIDDEN])
    for expert, other in zip(ours.experts, theirs.experts, strict=True):
        assert (expert(x) - other(x)).norm() < 0.01 * other(x).norm()


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (lambda it: it.pop("model.norm.weight"), {}, "has no tensor for model.norm.weight"),
        (lambda it: it.update(rotation=np.ones(4, np.float32)), {}, "has the tensor rotation"),
        (len, {"intermediate_size": 64}, r"config.json makes it \[64,128\]"),
        (len, {"colour": 1}, "has no field colour"),
    ],
)
def test_it_fails_closed(library, rng, tmp_path, edit, options, message):
    write(tmp_path, rng, "Llama", edit)
    with pytest.raises(ValueError, match=message):
        nn.from_pretrained(tmp_path, **options)


def test_the_example_generates(library, rng, tmp_path, monkeypatch, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers

    write(tmp_path, rng, "Llama")
    words = Tokenizer(models.WordLevel({f"w{it}": it for it in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "w5 w6 "])
    runpy.run_path(str(ROOT / "examples" / "run_checkpoint.py"))
    logits = nn.from_pretrained(tmp_path)(paddle.to_tensor([[5, 6]]), return_dict=True).logits
    assert f"w5 w6 w{int(logits[0, -1].argmax())} " in capsys.readouterr().out


def test_any_paddle_model_is_quantised_whole_or_not_at_all():
    shared, linear = paddle.nn.Linear(32, 32), paddle.nn.Linear
    names = {"a": shared, "b": shared, "kept": linear(32, 32), "router": linear(32, 32)}
    model = paddle.nn.LayerDict(names | {"last": linear(32, 32), "odd": linear(32, 10)})
    weight = model["last"].weight.clone()
    model["last"].weight.set_value(weight * np.nan)
    with pytest.warns(UserWarning, match="1 layers stay unquantised, such as odd"):
        with pytest.raises(ValueError, match="layer last: "):
            nn.quantize_model(model)
        assert not count(model)
        model["last"].weight.set_value(weight)
        assert nn.quantize_model(model, "int8", skip="kept") is model
    assert [it for it in model if isinstance(model[it], nn.QuantizedLinear)] == ["a", "b", "last"]
    assert model["a"] is model["b"]
    x = paddle.randn([3, 32])
    np.testing.assert_allclose(model["a"](x).numpy(), shared(x).numpy(), atol=0.05)


def test_layers_with_a_hook_or_a_forward_of_their_own_stay_as_they_are():
    model = paddle.nn.Sequential(*(paddle.nn.Linear(128, 128) for _ in range(3)))
    model[0].register_forward_post_hook(lambda layer, inputs, output: 2 * output)
    plain = model[1].forward
    model[1].forward = lambda x: 2 * plain(x)
    with pytest.warns(UserWarning, match="does more than multiply"):
        nn.quantize_model(model)
    assert [type(it) for it in model] == [paddle.nn.Linear] * 2 + [nn.QuantizedLinear]
