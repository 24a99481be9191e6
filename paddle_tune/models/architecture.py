"""Puts a model together from its fields, whatever its architecture is called."""

from paddle_tune.errors import InputError
from paddle_tune.models.attention import attention_weights
from paddle_tune.models.biases import has_bias
from paddle_tune.models.feed_forward import feed_forward_weights
from paddle_tune.models.fields import Fields
from paddle_tune.models.sharding import Model, Split, Weight
from paddle_tune.store.files import StrPath

# Keys that mark layers whose shapes we would get wrong or leave out.
_UNKNOWN_FORMS = {
    "is_encoder_decoder": "an encoder and a decoder",
    "block_configs": "layers of different sizes",
    "global_head_dim": "layers of different sizes",
    "num_attention_heads_per_layer": "layers of different sizes",
    "mamba_d_state": "state-space layers",
    "mamba_num_heads": "state-space layers",
    "linear_attn_config": "an unknown form of linear attention",
    "o_lora_rank": "a low-rank output projection",
    "ffn_config": "MLP sizes in a section of their own",
}


def load_model(path: StrPath) -> Model:
    """Reads a model's folder or its config.json."""
    fields = Fields(path)
    for key, form in _UNKNOWN_FORMS.items():
        if fields.get(key):
            raise InputError(
                f"{fields.path} describes a model with {form} ({key}), whose shapes "
                "paddle_tune cannot derive; give them as --n and --k"
            )
    hidden = fields.size("hidden_size", "n_embd", "d_model", "n_embed")
    weights = attention_weights(fields, hidden) + feed_forward_weights(fields, hidden)
    weights = [it._replace(bias="row") if has_bias(fields, it.name) else it for it in weights]
    vocabulary = Split(fields.size("vocab_size", "padded_vocab_size"), "tokens", rule="pad")
    dtype = fields.get("dtype", "torch_dtype")
    experts_per_token = fields.numbers("num_experts_per_tok", "moe_k", "moe_topk", "moe_top_k")
    return Model(
        weights=(*weights, Weight("lm_head", (vocabulary,), hidden, "lm_head")),
        dtype=dtype if isinstance(dtype, str) else None,
        experts_per_token=max(experts_per_token, default=0),
    )
