"""The projections of each form of attention."""

from paddle_tune.errors import InputError
from paddle_tune.models.fields import Fields
from paddle_tune.models.sharding import Split, Weight


def attention_weights(fields: Fields, hidden: int) -> list[Weight]:
    heads = fields.size("num_attention_heads", "n_head", "n_heads", "num_heads")
    if fields.find("kv_lora_rank", "qk_nope_head_dim") and fields.get("use_mla") is not False:
        return _latent(fields, hidden, heads) + _sparse_indexer(fields, hidden)
    return _grouped_query(fields, hidden, heads) + _gated_delta_net(fields, hidden)


def _query_heads(heads: int, width: int) -> Split:
    return Split(heads, "attention heads", width)


def _grouped_query(fields: Fields, hidden: int, heads: int) -> list[Weight]:
    head_dim = fields.size("head_dim", "kv_channels", "attention_head_dim", default=0)
    if not head_dim and hidden % heads:
        raise InputError(
            f"{fields.path} lacks the key head_dim, and its hidden size {hidden} "
            f"is not a multiple of its {heads} attention heads; add the key"
        )
    head_dim = head_dim or hidden // heads
    value_dim = fields.size("v_head_dim", default=head_dim)
    query_dim = head_dim * (2 if fields.get("attn_output_gate") is True else 1)
    keys_and_values = Split(
        _key_value_heads(fields, heads), "key-value heads", head_dim + value_dim, "replicate"
    )
    return [
        Weight("qkv_proj", (_query_heads(heads, query_dim), keys_and_values), hidden),
        Weight("o_proj", hidden, (_query_heads(heads, value_dim),)),
    ]


def _key_value_heads(fields: Fields, heads: int) -> int:
    if fields.get("multi_query") is True and not fields.get("new_decoder_architecture"):
        return 1
    if fields.get("multi_query_attention") is False:  # ChatGLM then ignores its group count.
        return heads
    names = ("num_key_value_heads", "multi_query_group_num", "num_kv_heads", "num_query_groups")
    return fields.size(*names, default=heads)


def _latent(fields: Fields, hidden: int, heads: int) -> list[Weight]:
    """Multi-head latent attention. The projections down to the latents are not split."""
    query_rank, key_rank = fields.size("q_lora_rank", default=0), fields.size("kv_lora_rank")
    plain, rotary = fields.size("qk_nope_head_dim"), fields.size("qk_rope_head_dim")
    value_dim = fields.size("v_head_dim")
    queries = (_query_heads(heads, plain + rotary),)
    if query_rank:
        inputs = [
            Weight("qkv_a_proj", query_rank + key_rank + rotary, hidden),
            Weight("q_b_proj", queries, query_rank),
        ]
    else:
        inputs = [Weight("q_proj", queries, hidden), Weight("kv_a_proj", key_rank + rotary, hidden)]
    return [
        *inputs,
        Weight("kv_b_proj", (_query_heads(heads, plain + value_dim),), key_rank),
        Weight("o_proj", hidden, (_query_heads(heads, value_dim),)),
    ]


def _sparse_indexer(fields: Fields, hidden: int) -> list[Weight]:
    """DeepSeek V3.2's token selector, which every rank holds whole."""
    if not fields.find("index_n_heads"):
        return []
    heads, head_dim = fields.size("index_n_heads"), fields.size("index_head_dim")
    return [
        Weight("indexer.wq_b", heads * head_dim, fields.size("q_lora_rank")),
        Weight("indexer.wk", head_dim, hidden),
    ]


def _gated_delta_net(fields: Fields, hidden: int) -> list[Weight]:
    """The linear attention that Qwen3-Next alternates with the ordinary kind."""
    if not fields.find("linear_num_value_heads"):
        return []
    keys, values = (
        Split(
            fields.size(f"linear_num_{role}_heads"),
            f"linear-attention {role} heads",
            fields.size(f"linear_{role}_head_dim"),
        )
        for role in ("key", "value")
    )
    return [
        Weight("linear_attn.in_proj_qkvz", (keys, keys, values, values), hidden),
        Weight("linear_attn.out_proj", hidden, (values,)),
    ]
