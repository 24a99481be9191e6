"""Puts a model together from its fields, whatever its architecture is called."""

import sys

from paddle_tune.errors import InputError
from paddle_tune.models.attention import attention_weights
from paddle_tune.models.biases import has_bias
from paddle_tune.models.doubts import doubts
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
_EXPERTS_PER_TOKEN = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "moe_k",
    "moe_topk",
    "moe_top_k",
)


def load_model(path: StrPath) -> Model:
    """Reads a model's folder or its config.json. Says on stderr if its shapes are in doubt."""
    fields = Fields(path)
    model = _derive(fields)
    for doubt in doubts(fields, model):
        print(doubt if doubt.isprintable() else ascii(doubt)[1:-1], file=sys.stderr)
    return model


def _derive(fields: Fields) -> Model:
    for key, form in _UNKNOWN_FORMS.items():
        if fields.get(key) and (key, fields.family) != ("linear_attn_config", "kimi_linear"):
            raise InputError(
                f"{fields.path} describes a model with {form} ({key}), whose shapes "
                "paddle_tune cannot derive; give them as --n and --k"
            )
    hidden = fields.size("hidden_size", "n_embd", "d_model", "n_embed")
    weights = attention_weights(fields, hidden) + feed_forward_weights(fields, hidden)
    weights += _hyper_connections(fields, hidden)
    weights = [it._replace(bias="row") if has_bias(fields, it.name) else it for it in weights]
    vocabulary = Split(fields.size("vocab_size", "padded_vocab_size"), "tokens", rule="pad")
    dtype = fields.get("dtype", "torch_dtype")
    experts_per_token = fields.numbers(*_EXPERTS_PER_TOKEN)
    return Model(
        weights=(*weights, Weight("lm_head", (vocabulary,), hidden, "lm_head")),
        dtype=dtype if isinstance(dtype, str) else None,
        experts_per_token=max(experts_per_token, default=0),
        config=fields.path,
    )


def _hyper_connections(fields: Fields, hidden: int) -> list[Weight]:
    """Qwen4 mixes its residual streams through a low rank, whole on every rank."""
    if not fields.find("hc_lowrank"):
        return []
    streams, rank = fields.size("hc_count") * hidden, fields.size("hc_lowrank")
    return [
        Weight("hyper_connection.down", rank, streams),
        Weight("hyper_connection.up", streams, rank),
    ]
