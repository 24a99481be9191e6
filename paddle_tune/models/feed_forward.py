"""The MLPs: dense, shared experts, routed experts and their router."""

from paddle_tune.errors import InputError, excerpt
from paddle_tune.models.fields import Fields
from paddle_tune.models.sharding import Split, Weight

SHARED_PREFIX = "shared_experts."
MOST_LAYERS = 1024  # That are looked at one by one.

_WIDTH = ("intermediate_size", "ffn_hidden_size", "n_inner", "ffn_dim")
_DENSE_WIDTH = ("intermediate_size_mlp", "dense_intermediate_size")
_EXPERT_COUNT = ("num_experts", "n_routed_experts", "moe_num_experts", "num_local_experts")
_EXPERT_WIDTH = ("moe_intermediate_size", "expert_intermediate_size", "moe_ffn_hidden_size")
_SHARED_COUNT = (
    "n_shared_experts",
    "moe_num_shared_experts",
    "num_shared_experts",
    "num_shared_expert",
)
_SHARED_WIDTH = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
)
_LEADING_DENSE = ("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers")
_EXPERT_INTERVAL = ("moe_layer_interval", "decoder_sparse_step", "interleave_moe_layer_step")
_GPT_FAMILIES = ("gpt2", "bloom", "falcon", "mpt")  # No gate, and 4 x hidden unless stated.
_MOST_EXPERT_SIZES = 64
_LARGEST_MULTIPLIER = 100


def feed_forward_weights(fields: Fields, hidden: int) -> list[Weight]:
    gated = _is_gated(fields)
    groups = _expert_groups(fields)
    weights = []
    if not groups or _has_dense_layers(fields):
        weights += mlp("", hidden, _dense_width(fields, hidden), gated)
    if groups and (shared := _shared_width(fields, expert_width=groups[0][1])):
        weights += mlp(SHARED_PREFIX, hidden, shared, gated)
    for position, (count, width) in enumerate(groups):
        prefix = f"experts_{position + 1}." if position else "experts."
        pair = mlp(prefix, hidden, width, gated)
        weights += [weight._replace(kind="expert", experts=count) for weight in pair]
    counts = dict.fromkeys(count for count, _ in groups)
    return weights + [Weight("router", count, hidden, "router") for count in counts]


def mlp(prefix: str, hidden: int, width: int, gated: bool = True) -> list[Weight]:
    channels = Split(width, f"intermediate channels of {prefix}down_proj")
    return [
        Weight(f"{prefix}gate_up_proj", (channels, channels), hidden)
        if gated
        else Weight(f"{prefix}up_proj", (channels,), hidden),
        Weight(f"{prefix}down_proj", hidden, (channels,)),
    ]


def _is_gpt_style(fields: Fields) -> bool:
    return fields.family in _GPT_FAMILIES or fields.find("n_embd") is not None


def _is_gated(fields: Fields) -> bool:
    """No key says so, but the activation and the norm tell."""
    named = fields.get("hidden_act", "hidden_activation", "activation_function", "activation")
    if named is None:
        return not _is_gpt_style(fields)
    activation = str(named).lower()
    if "gelu" in activation:  # Gated in Gemma and its like; plain beside a LayerNorm.
        return fields.family.startswith("gemma") or fields.find("rms_norm_eps") is not None
    return activation not in ("relu", "relu2", "xielu")


def _dense_width(fields: Fields, hidden: int) -> int:
    if fields.find(*_DENSE_WIDTH):  # intermediate_size is then the experts'.
        return fields.size(*_DENSE_WIDTH)
    if fields.family == "lfm2":
        return _lfm2_width(fields)
    if fields.family == "qwen":  # The first Qwen counts gate and up together.
        return max(fields.size(*_WIDTH) // 2, 1)
    return fields.size(*_WIDTH, default=4 * hidden if _is_gpt_style(fields) else None)


def _lfm2_width(fields: Fields) -> int:
    """Its file states the width of an MLP without a gate that has as many weights."""
    width = fields.size("block_ff_dim", *_WIDTH)
    if fields.get("block_auto_adjust_ff_dim") is False:
        return width
    multiplier = fields.get("block_ffn_dim_multiplier") or 1
    if type(multiplier) not in (int, float) or not 0 < multiplier < _LARGEST_MULTIPLIER:
        raise InputError(
            f"{fields.path}: block_ffn_dim_multiplier is {excerpt(multiplier)}, "
            f"but must be a number between 0 and {_LARGEST_MULTIPLIER}"
        )
    width = max(int(multiplier * (2 * width // 3)), 1)
    return width + -width % fields.size("block_multiple_of", default=256)


def _expert_groups(fields: Fields) -> list[tuple[int, int]]:
    """Each distinct (count, width). ERNIE VL has one for text and then one for images."""
    counts, widths = fields.numbers(*_EXPERT_COUNT), fields.numbers(*_EXPERT_WIDTH)
    if not counts and any(widths):
        raise fields.missing(*_EXPERT_COUNT)
    all_dense = 0 < fields.layer_count() <= min(fields.numbers(*_LEADING_DENSE), default=0)
    if max(counts, default=0) <= 1 or all_dense:
        return []
    if not any(widths):
        # Mixtral and OLMoE have only one width. In the others, that one is the dense layers'.
        if fields.find("n_routed_experts", "moe_num_experts", "decoder_sparse_step") or (
            fields.family.startswith("qwen")
        ):
            raise fields.missing(_EXPERT_WIDTH[0])
        widths = [fields.size(*_WIDTH)]
    if len(counts) == 1:
        counts *= len(widths)
    elif len(widths) == 1:
        widths *= len(counts)
    names = f"{fields.find(*_EXPERT_COUNT)} and {fields.find(*_EXPERT_WIDTH) or _WIDTH[0]}"
    if len(counts) != len(widths):
        raise InputError(
            f"{fields.path}: {names} must be lists of one length, "
            f"not {len(counts)} and {len(widths)}"
        )
    groups = list(dict.fromkeys(pair for pair in zip(counts, widths, strict=True) if all(pair)))
    if len(groups) > _MOST_EXPERT_SIZES:
        raise InputError(
            f"{fields.path}: {names} give {len(groups)} sizes; the limit is {_MOST_EXPERT_SIZES}"
        )
    return groups


def _shared_width(fields: Fields, expert_width: int) -> int:
    """Servers run all the shared experts as one MLP."""
    count = max(fields.numbers(*_SHARED_COUNT), default=None)
    if width := fields.size(*_SHARED_WIDTH, default=0):
        return width * (1 if count is None else count)
    return expert_width * (count or 0)


def layers_with_experts(fields: Fields) -> list[bool]:
    """For each layer of a model with experts, as far as the common keys tell."""
    if isinstance(types := fields.get("mlp_layer_types"), list):
        return [it != "dense" for it in types]
    if isinstance(fields.get("moe_layer_freq"), list):
        return [bool(it) for it in fields.numbers("moe_layer_freq")]
    first = min(fields.numbers(*_LEADING_DENSE), default=0)
    step = max(fields.numbers(*_EXPERT_INTERVAL), default=1) or 1
    dense = set(fields.numbers("mlp_only_layers"))
    layers = range(min(fields.layer_count(), MOST_LAYERS))
    return [it >= first and (it + 1) % step == 0 and it not in dense for it in layers]


def _has_dense_layers(fields: Fields) -> bool:
    """Whether any layer of a model with experts has an ordinary MLP."""
    if isinstance(types := fields.get("mlp_layer_types"), list):
        return "dense" in types
    layers = fields.layer_count()
    last_with_experts = max(fields.numbers("moe_layer_end_index", least=-1), default=-1)
    return (
        any(fields.numbers(*_LEADING_DENSE))
        or max(fields.numbers(*_EXPERT_INTERVAL), default=1) > 1
        or any(value != 1 for value in fields.numbers("moe_layer_freq"))  # A step, or flags.
        or any(layer < layers or not layers for layer in fields.numbers("mlp_only_layers"))
        or 0 < len(fields.numbers("moe_layers")) < layers
        or 0 <= last_with_experts < layers - 1
    )
