"""examples/run_checkpoint.py on tiny models, against a float64 decoder."""

import runpy
import sys

import checkpoint_files as stored
import numpy as np
import pytest
from command_line import ROOT
from reference import relative_error

pytest.importorskip("paddle")
tokenizers = pytest.importorskip("tokenizers")

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "run_checkpoint.py"))
VOCABULARY, HIDDEN, HEADS, KV_HEADS, HEAD, INNER, EXPERTS, LAYERS = 48, 64, 4, 2, 32, 64, 4, 2
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=21).tolist()
CONFIG = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50.0,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}


def write_model(folder, rng, family, quantized=True, **config):
    """Returns each tensor in float64. Qwen3-MoE has experts in its last layer."""
    linears, plain = {}, {"model.embed_tokens.weight": rng.normal(0, 1, (VOCABULARY, HIDDEN))}
    norms = {"model.norm": HIDDEN}
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        norms |= {f"{layer}.{it}_layernorm": HIDDEN for it in ("input", "post_attention")}
        for role, heads in zip("qkv", (HEADS, KV_HEADS, KV_HEADS), strict=True):
            linears[f"{layer}.self_attn.{role}_proj"] = heads * HEAD, HIDDEN
            if family == "qwen2":
                plain[f"{layer}.self_attn.{role}_proj.bias"] = rng.normal(0, 1, heads * HEAD)
        linears[f"{layer}.self_attn.o_proj"] = HIDDEN, HEADS * HEAD
        mlps = [f"{layer}.mlp"]
        if family == "qwen3_moe":
            norms |= {f"{layer}.self_attn.{it}_norm": HEAD for it in "qk"}
            if layer.endswith(str(LAYERS - 1)):
                plain[f"{layer}.mlp.gate.weight"] = rng.normal(0, 0.3, (EXPERTS, HIDDEN))
                mlps = [f"{layer}.mlp.experts.{index}" for index in range(EXPERTS)]
        for mlp in mlps:
            linears |= {f"{mlp}.{it}_proj": (INNER, HIDDEN) for it in ("gate", "up")}
            linears[f"{mlp}.down_proj"] = HIDDEN, INNER
    plain |= {f"{name}.weight": rng.uniform(1, 2, size) for name, size in norms.items()}
    plain["model.norm.weight"] /= 8
    if family != "llama":
        plain["lm_head.weight"] = rng.normal(0, 1, (VOCABULARY, HIDDEN))

    tensors, weights, settings = stored.layers(stored.compressed_tensors, rng, linears)
    weights = {f"{name}.weight": w for name, w in weights.items()}
    if not quantized:
        tensors, plain, settings = {}, plain | weights, None
    tensors |= {name: array.astype(np.float32) for name, array in plain.items()}
    config = CONFIG | {"model_type": family, "tie_word_embeddings": family == "llama"} | config
    stored.save(folder, tensors, settings, **config)
    words = tokenizers.models.WordLevel({f"w{it}": it for it in range(VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text.txt").write_text(" ".join(f"w{it}" for it in TOKENS))
    return plain | weights


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def float64_logits(tensors, tokens):
    def linear(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * tensors[f"{name}.weight"]

    def heads(name, role, x):
        x = linear(f"{name}.{role}_proj", x).reshape(len(x), -1, HEAD)
        x = norm(f"{name}.{role}_norm", x) if f"{name}.{role}_norm.weight" in tensors else x
        if role != "v":
            angles = np.outer(range(len(x)), 50 ** -np.linspace(0, 1, HEAD // 2, endpoint=False))
            turned = (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * np.exp(1j * angles)[:, None]
            x = np.concatenate([turned.real, turned.imag], -1)
        return x.repeat(HEADS // x.shape[1], axis=1)

    def mlp(name, x):
        if f"{name}.gate.weight" in tensors:
            odds = softmax(linear(f"{name}.gate", x))
            odds[odds < np.sort(odds)[:, [-2]]] = 0
            outs = [mlp(f"{name}.experts.{index}", x) for index in range(EXPERTS)]
            return np.einsum("te,eth->th", odds / odds.sum(-1, keepdims=True), outs)
        gate, up = linear(f"{name}.gate_proj", x), linear(f"{name}.up_proj", x)
        return linear(f"{name}.down_proj", gate / (1 + np.exp(-gate)) * up)

    x = tensors["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        normed = norm(f"{layer}.input_layernorm", x)
        q, k, v = (heads(f"{layer}.self_attn", role, normed) for role in "qkv")
        scores = np.einsum("thd,shd->hts", q, k) / np.sqrt(HEAD)
        odds = softmax(np.where(np.tri(len(x)), scores, -np.inf))
        mixed = np.einsum("hts,shd->thd", odds, v).reshape(len(x), -1)
        x = x + linear(f"{layer}.self_attn.o_proj", mixed)
        x = x + mlp(f"{layer}.mlp", norm(f"{layer}.post_attention_layernorm", x))
    head = "lm_head" if "lm_head.weight" in tensors else "model.embed_tokens"
    return linear(head, norm("model.norm", x))


def float64_perplexity(tensors, window):
    runs = [TOKENS[start : start + window + 1] for start in range(0, len(TOKENS) - 1, window)]
    odds = [softmax(float64_logits(tensors, it[:-1]))[range(len(it) - 1), it[1:]] for it in runs]
    return np.exp(-np.log(np.concatenate(odds)).mean())


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words, main=EXAMPLE["main"]):
        monkeypatch.setattr(sys, "argv", ["example", *map(str, words)])
        main()
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize(
    ("family", "quantized", "bound"),
    [
        ("qwen2", False, 1e-5),
        ("llama", True, 0.06),
        ("qwen2", True, 0.06),
        ("qwen3_moe", True, 0.06),
    ],
)
def test_logits_match_float64_through_the_cache(tmp_path, rng, family, quantized, bound):
    tensors = write_model(tmp_path, rng, family, quantized)
    model, cache = EXAMPLE["Model"](tmp_path), {}
    logits = [model.logits(it, cache).numpy() for it in (TOKENS[:9], TOKENS[9:10], TOKENS[10:])]
    assert relative_error(np.concatenate(logits), float64_logits(tensors, TOKENS)) < bound


def test_it_prints_the_likeliest_words_and_the_perplexity(tmp_path, rng, command):
    tensors, tokens = write_model(tmp_path, rng, "qwen2", quantized=False), [3, 9]
    for _ in range(5):
        tokens.append(int(float64_logits(tensors, tokens)[-1].argmax()))
    words = "--prompt", "w3 w9", "--new-tokens", 5, "--text", tmp_path / "text.txt", "--window", 8
    assert command(tmp_path, *words) == [
        " ".join(f"w{it}" for it in tokens),
        f"perplexity {float64_perplexity(tensors, 8):.2f} on 20 tokens",
    ]


def test_every_scheme_stays_near_the_unquantised_perplexity(tmp_path, rng, command):
    expected = float64_perplexity(write_model(tmp_path, rng, "qwen2", quantized=False), 512)
    tool = runpy.run_path(str(ROOT / "tools" / "benchmarks" / "perplexity.py"))
    rows = command(tmp_path, tmp_path / "text.txt", main=tool["main"])[2:]
    table = {row.split("|")[1].strip(): list(map(float, row.split("|")[2:-1])) for row in rows}
    assert table.pop("unquantised") == [round(expected, 2)]
    assert all(0.005 < abs(it - expected) < 0.2 * expected for row in table.values() for it in row)
    line = command(tmp_path, "--text", tmp_path / "text.txt", "--groupsize", 32)[-1]
    assert float(line.split()[1]) == table["groups of 32"][1]


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        ({"model_type": "gemma3"}, [], "model_type is 'gemma3'"),
        ({"rope_scaling": {"type": "yarn"}}, [], "rope_type is 'yarn'"),
        ({"use_sliding_window": True}, [], "no sliding window"),
        ({"num_hidden_layers": 3}, [], "has no tensor model.layers.2"),
        ({}, ["--prompt", ""], "prompt is empty"),
        ({}, ["--text", "nonesuch.txt"], "nonesuch.txt"),
    ],
)
def test_what_it_cannot_run_is_refused(tmp_path, rng, command, capsys, config, words, message):
    write_model(tmp_path, rng, "llama", **config)
    with pytest.raises(SystemExit, match="2"):
        command(tmp_path, *words)
    assert message in capsys.readouterr().err


def test_a_hub_name_is_refused_with_the_remedy(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("Qwen/Qwen3-8B")
    assert "download the model" in capsys.readouterr().err
