"""What a user may put under "paddle_tune" in vLLM's additional_config."""

from dataclasses import dataclass, fields
from typing import Any

from paddle_tune.errors import InputError, excerpt
from paddle_tune.vllm import NAME


@dataclass(frozen=True)
class Settings:
    input_format: str | None = None  # None is the checkpoint's own.
    op_configs: str | None = None  # The path of an op-config file.
    round_small_groups: bool = False
    fuse_mlps: bool = True

    @classmethod
    def of(cls, additional_config: Any) -> "Settings":
        given = additional_config.get(NAME, {}) if isinstance(additional_config, dict) else {}
        names = [it.name for it in fields(cls)]
        if not isinstance(given, dict) or not given.keys() <= set(names):
            raise InputError(
                f'additional_config has {excerpt(given)} under "{NAME}"; '
                f"give an object with any of {', '.join(names)}"
            )
        self = cls(**given)
        for name, is_good, wanted in (
            ("input_format", self.input_format in (None, "16bit", "fp8"), '"16bit" or "fp8"'),
            ("op_configs", isinstance(self.op_configs, str | None), "the path of a file"),
            ("round_small_groups", isinstance(self.round_small_groups, bool), "true or false"),
            ("fuse_mlps", isinstance(self.fuse_mlps, bool), "true or false"),
        ):
            if not is_good:
                raise InputError(
                    f"additional_config's {name} is {excerpt(given[name])}; give {wanted}"
                )
        return self
