"""What a model's experts compute between their two GEMMs, from its config."""

import math
import re
from typing import NamedTuple

from paddle_tune.checkpoint.section import Section

_NAME_KEYS = ("hidden_activation", "hidden_act", "activation_function")
_SILU = ("silu", "swish", "swiglu")
_LIMIT_LISTS = ("swiglu_limits", "expert_swiglu_limit_list")  # By layer. They clamp after SiLU.
_SOFT_CAPS = ("mlp_gate_softcap", "mlp_up_softcap")
_GPT_OSS_ALPHA, _GPT_OSS_LIMIT = 1.702, 7.0


class Activation(NamedTuple):
    name: str  # "swiglu", "swigluoai", or what the config calls any other.
    alpha: float = 1.0
    limit: float | None = None


def activation_of(config: Section, prefix: str, is_gpt_oss: bool) -> Activation:
    """That of the experts under this prefix. `is_gpt_oss` says that their tensors show it."""
    values = config.values
    name = next((config.get(key, "").lower() for key in _NAME_KEYS if key in values), "silu")
    if name not in (*_SILU, "swigluoai"):
        return Activation(name)
    for key in _SOFT_CAPS:
        if values.get(key):
            return Activation(f"{name} with {key}")
    for key in _LIMIT_LISTS:
        if any(_own_entries(config.get(key, []), prefix)):
            return Activation(f"{name} with {key}")
    # transformers saves these models with "silu", and so only swiglu_alpha tells.
    is_gpt_oss |= name == "swigluoai" or "swiglu_alpha" in values
    is_gpt_oss |= values.get("model_type") == "gpt_oss"
    limit = config.get("swiglu_limit", _GPT_OSS_LIMIT if is_gpt_oss else 0.0)
    if not limit >= 0:
        raise config.bad("swiglu_limit", "above 0, or 0 for none")
    if not is_gpt_oss:
        return Activation("swiglu", limit=limit or None)
    if not math.isfinite(alpha := config.get("swiglu_alpha", _GPT_OSS_ALPHA)):
        raise config.bad("swiglu_alpha", "finite")
    return Activation("swigluoai", alpha, limit or None)


def _own_entries(by_layer: list[object], prefix: str) -> list[object]:
    """This layer's entry, or all of them if the prefix does not say which that is."""
    number = re.search(r"(?:^|\.)layers\.(\d{1,9})(?:\.|$)", prefix)
    return by_layer[int(number[1]) :][:1] if number else by_layer
