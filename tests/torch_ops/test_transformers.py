"""The transformers example, and the check of its logits, on tiny models."""

import runpy

import checkpoint_files as files
import numpy as np
import pytest
from command_line import ROOT

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
example = runpy.run_path(str(ROOT / "examples/transformers_model.py"))
check = runpy.run_path(str(ROOT / "tools/checks/compare_logits.py"))

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
CONFIGS = {
    "tied, with biases": lambda: transformers.Qwen2Config(**SIZES, tie_word_embeddings=True),
    "moe": lambda: transformers.Qwen3MoeConfig(**SIZES, **EXPERTS, mlp_only_layers=[0]),
}
TOKENS = torch.arange(48) * 7 % 96


def write(folder, rng, kind, leave_out=None):
    """Writes an AWQ checkpoint, and gives transformers' own float32 model of its values."""
    torch.manual_seed(0)
    model, stored = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).eval(), {}

    def quantise(name, weight):
        own, values, settings = files.awq(rng, *weight.shape)
        own["scales"] = own["scales"] * np.float16(
            factor := 2.0 ** -round(np.log2(values.std() * 64))
        )
        weight.copy_(torch.from_numpy(values * factor))
        stored.update({f"{name}.{part}": it for part, it in own.items()})
        return settings

    for name, tensor in model.requires_grad_(False).named_parameters():
        layer, _, own = name.rpartition(".")
        if name.endswith("_proj.weight"):
            settings = quantise(layer, tensor)
        elif layer.endswith(".experts"):
            roles = own.removesuffix("_proj").split("_")
            for expert, weights in enumerate(tensor):
                for role, weight in zip(roles, weights.chunk(len(roles)), strict=True):
                    quantise(f"{layer}.{expert}.{role}_proj", weight)
        elif name != leave_out:
            stored[name] = tensor.add_(torch.randn_like(tensor) / 20).numpy()
    files.save(folder, stored, settings, shards=2, **model.config.to_dict())
    return model


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_logits_are_those_of_transformers_own_model(rng, tmp_path, kind):
    expected = check["logits_of"](write(tmp_path, rng, kind), TOKENS)
    model = example["load"](tmp_path)
    kinds = [type(it).__name__ for it in model.modules()]
    assert (kinds.count("Linear"), kinds.count("W4A8MoE")) == (1, kind == "moe")
    error = check["distance"](check["logits_of"](model, TOKENS), expected)
    yardstick = check["logits_of"](check["in_float32"](model), TOKENS)
    assert check["distance"](yardstick, expected) < error / 2 < 0.015


def test_only_the_first_layers(rng, tmp_path):
    write(tmp_path, rng, "tied, with biases", leave_out="model.layers.1.input_layernorm.weight")
    assert len(example["load"](tmp_path, layers=1).model.layers) == 1
    with pytest.raises(ValueError, match="has no tensor model.layers.1.input_layernorm.weight"):
        example["load"](tmp_path)


def test_the_check_notices_one_wrong_layer(rng, tmp_path, capsys):
    write(tmp_path, rng, "tied, with biases")
    model = example["load"](tmp_path)
    cpu, exact = (check["logits_of"](it, TOKENS) for it in (model, check["in_float32"](model)))
    assert check["report"](cpu, cpu, exact, "cpu")
    model.model.layers[1].mlp.down_proj.scale[0] *= -1
    assert not check["report"](check["logits_of"](model, TOKENS), cpu, exact, "cpu")
    assert "FAILED" in capsys.readouterr().out
