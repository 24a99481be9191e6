"""Which of a model's layers add a bias."""

from paddle_tune.models.fields import Fields

_INPUTS = ("qkv_proj", "qkv_a_proj", "kv_a_proj")
_MLP = ("gate_up_proj", "up_proj", "down_proj")

# Families whose files do not say, or whose attention_bias does not mean both projections.
_BIASED_THROUGHOUT = ("gpt2", "bloom", "gpt_neox", "gpt_bigcode", "opt", "phi")
_BIASED_INPUTS = ("qwen", "qwen2")
_PLAIN_OUTPUT = ("glm", "glm4")


def has_bias(fields: Fields, layer: str) -> bool:
    def stated(*names: str, otherwise: bool) -> bool:
        return otherwise if fields.find(*names) is None else fields.get(*names) is True

    everywhere = stated(
        "use_bias", "add_bias_linear", "bias", otherwise=fields.family in _BIASED_THROUGHOUT
    )
    if fields.family == "gpt_oss" and layer.startswith(("experts.", "router")):
        return True
    generation = fields.family.partition("_")[0]
    if layer in _INPUTS:
        usual = everywhere or generation in _BIASED_INPUTS
        return stated("qkv_bias", "add_qkv_bias", "attention_bias", otherwise=usual)
    if layer == "o_proj" and generation not in _PLAIN_OUTPUT:
        return stated("attention_bias", otherwise=everywhere)
    return layer.rpartition(".")[2] in _MLP and stated("mlp_bias", otherwise=everywhere)
