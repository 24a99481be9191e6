"""A config.json as checked fields, each of which families know by several names."""

import os
import re
from pathlib import Path
from typing import Any

from paddle_tune.errors import InputError, excerpt
from paddle_tune.store import files
from paddle_tune.store.model_folder import model_folder
from paddle_tune.store.tuning_key import LARGEST_SIZE

LARGEST_CONFIG = 8 * files.MEBIBYTE
_WEIGHT_FILES = ".safetensors", ".safetensors.index.json", ".bin", ".pdparams", ".gguf"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

# Where multimodal models keep their language model, outermost first.
_NESTS = ("thinker_config", "llm_config", "language_config", "text_config")

# Sections that hold a few sizes of their own, which are read as "section.key".
_SECTIONS = ("linear_attn_config", "sparse_attention_config")

# What a family's code assumes and its published files leave out.
_UNSTATED: dict[str, dict[str, Any]] = {
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262208,
    },
    "kimi_linear": {"first_k_dense_replace": 1},
    "llama4_text": {"num_shared_experts": 1},
    "qwen3_next": {"attn_output_gate": True},
    "qwen3_5_text": {"attn_output_gate": True},
    "qwen3_5_moe_text": {"attn_output_gate": True},
    "qwen4_text": {"attn_output_gate": True},
    "qwen4_moe_text": {"attn_output_gate": True},
}


class Fields:
    """The language model's fields. Methods take a field's names, of which the first found wins."""

    def __init__(self, path: files.StrPath) -> None:
        self.path = locate(os.fspath(path))
        text = files.decode(files.read_bytes(self.path, LARGEST_CONFIG), self.path)
        level = files.parse_json(text, self.path)
        if not isinstance(level, dict):
            raise InputError(f"{self.path} must hold a JSON object, not {excerpt(level)}")
        values = _without_nulls(level)
        for nest in _NESTS:
            if isinstance(values.get(nest), dict):
                values |= _without_nulls(values[nest])
        for section in _SECTIONS:
            if isinstance(inner := values.get(section), dict):
                values |= {f"{section}.{key}": it for key, it in _without_nulls(inner).items()}
        self.family = str(values.get("model_type", ""))
        self._values = _UNSTATED.get(self.family, {}) | values

    def find(self, *names: str) -> str | None:
        return next((name for name in names if name in self._values), None)

    def get(self, *names: str) -> Any:
        name = self.find(*names)
        return None if name is None else self._values[name]

    def size(self, *names: str, default: int | None = None) -> int:
        """A positive number. With a default, the field may be absent or 0."""
        name = self.find(*names)
        if name is None:
            if default is None:
                raise self.missing(*names)
            return default
        number = self._number(name, self._values[name], least=1 if default is None else 0)
        return number or default or 0

    def numbers(self, *names: str, least: int = 0) -> list[int]:
        """A field that holds a number, or one for each modality or layer. Empty if absent."""
        name = self.find(*names)
        if name is None:
            return []
        value = self._values[name]
        items = value if isinstance(value, list) else [value]
        return [self._number(name, item, least) for item in items]

    def layer_count(self) -> int:
        """0 if the file does not say."""
        return self.size("num_hidden_layers", "num_layers", "n_layer", default=0)

    def missing(self, name: str, *other_names: str) -> InputError:
        others = f" (or {', '.join(other_names)})" if other_names else ""
        is_config = os.path.basename(self.path) == "config.json"
        remedy = "add it" if is_config else "name the model's folder or config.json, add the key"
        return InputError(
            f"{self.path} lacks the key {name}{others}; {remedy}, or give the shapes as --n and --k"
        )

    def _number(self, name: str, value: Any, least: int) -> int:
        if isinstance(value, str) and value.isdecimal() and len(value) <= 10:
            value = int(value)
        if type(value) not in (int, float) or not least <= value <= LARGEST_SIZE or value % 1:
            raise InputError(
                f"{self.path}: {name} is {excerpt(value)}, "
                f"but must be a whole number from {least} to {LARGEST_SIZE}"
            )
        return int(value)


def locate(path: str) -> str:
    path = os.path.expanduser(path)
    if os.path.isdir(path):
        if not os.access(path, os.X_OK):
            raise InputError(f"cannot read the folder {path}: permission denied")
        config = os.path.join(model_folder(Path(path)), "config.json")
        if not os.path.exists(config):
            raise InputError(f"the folder {path} has no config.json; name a model's own folder")
        return config
    if not os.path.exists(path):
        raise InputError(why_unknown(path))
    if path.endswith(_WEIGHT_FILES):
        raise InputError(f"{path} is a file of weights; name the folder that has its config.json")
    return path


def why_unknown(path: str) -> str:
    may_be_id = len(path) <= 200 and _HUB_ID.fullmatch(path)
    how = f" (from the hub, with `hf download {path}`)" if may_be_id else ""
    return (
        f"unknown model {excerpt(path, 200)}: there is no such folder or file; "
        f"download the model{how}, and give the path of its folder or of its config.json"
    )


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
