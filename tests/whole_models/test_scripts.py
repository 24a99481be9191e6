"""The examples and tools that run whole models in transformers."""

import runpy
import sys

import pytest
from command_line import ROOT
from tiny_models import TOKENS, save_tokenizer, tiny, torch, write_awq

from paddle_tune.torch import nn
from paddle_tune.transformers.quantizing import dequantized

check = runpy.run_path(str(ROOT / "tools/checks/compare_logits.py"))


def run(monkeypatch, script, *words):
    monkeypatch.setattr(sys, "argv", [script, *map(str, words)])
    runpy.run_path(str(ROOT / script), run_name="__main__")


def test_quantise_generate_and_measure(tmp_path, monkeypatch, capsys):
    plain, small, text = tmp_path / "plain", tmp_path / "small", tmp_path / "text"
    (model := tiny("mistral")).save_pretrained(plain)
    save_tokenizer(plain)
    text.write_text(" ".join(f"w{it}" for it in TOKENS))
    run(monkeypatch, "examples/save_quantized.py", plain, small)
    run(monkeypatch, "examples/transformers_model.py", small, "w5 w6 ")
    first = nn.from_pretrained(small)(torch.tensor([[5, 6]])).logits[0, -1].argmax()
    assert capsys.readouterr().out.startswith(f"w5 w6 w{first} ")

    run(monkeypatch, "tools/benchmarks/perplexity.py", plain, text, "--schemes", "MXFP4")
    run(monkeypatch, "tools/benchmarks/perplexity.py", small, text)
    rows = [it.split("|") for it in capsys.readouterr().out.splitlines() if "." in it]
    unquantised, mxfp4, exact, ours = (float(it[2]) for it in rows)
    expected = model(TOKENS[None], labels=TOKENS[None]).loss.exp().item()
    assert unquantised == pytest.approx(expected, rel=1e-4) != mxfp4
    assert ours == pytest.approx(exact, rel=0.005)
    assert check["main"]([str(small), "--text", str(text), "--device", "cpu", "--layers", "1"]) == 0


def test_the_check_notices_one_wrong_layer(rng, tmp_path, capsys):
    expected = check["logits_of"](write_awq(tmp_path, rng, tiny("qwen2")), TOKENS)
    model = nn.from_pretrained(tmp_path)
    cpu, exact = (check["logits_of"](it, TOKENS) for it in (model, dequantized(model)))
    narrow = nn.from_pretrained(tmp_path, dtype="bfloat16")
    rounded = check["logits_of"](dequantized(narrow, in_float32=False), TOKENS)
    assert 1e-3 < check["distance"](rounded, exact) < 0.05
    assert check["distance"](exact, expected) < 1e-3
    assert check["report"](cpu, cpu, rounded, exact, "cpu")
    model.model.layers[0].mlp.down_proj.scale[0] *= -1
    assert not check["report"](check["logits_of"](model, TOKENS), cpu, rounded, exact, "cpu")
    assert "FAILED" in capsys.readouterr().out
