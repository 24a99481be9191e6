"""The models that FlagGems' pretune knows by name."""

import os
from typing import NamedTuple

from paddle_tune.errors import InputError
from paddle_tune.models.architecture import load_model
from paddle_tune.models.fields import why_unknown
from paddle_tune.models.sharding import Bias, Kind, Layer, Model, Weight

DEFAULT_PRESET = "llama"


class _Preset(NamedTuple):
    """Sizes are (N, K). One with logits also gathers rows of their K."""

    mm: tuple[tuple[int, int], ...]
    addmm: tuple[tuple[int, int], ...] = ()
    logits: tuple[tuple[int, int], ...] = ()


PRESETS = {
    "llama": _Preset(
        mm=(
            *((1024, 4096), (128256, 4096), (14336, 4096), (4096, 14336)),
            *((4096, 4096), (6144, 4096), (28672, 4096)),
        ),
    ),
    "qwen": _Preset(
        mm=((3584, 3584), (18944, 3584), (3584, 18944), (152064, 3584), (37888, 3584)),
        addmm=((3584, 3584), (512, 3584), (4608, 3584)),
    ),
    "qwen3_0.6b": _Preset(
        mm=((4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072)), logits=((151936, 1024),)
    ),
    "qwen3_8b": _Preset(
        mm=((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)), logits=((151936, 4096),)
    ),
    "qwen3_30b_a3b": _Preset(
        mm=((5120, 2048), (2048, 4096), (128, 2048)), logits=((151936, 2048),)
    ),
    "qwen2.5_7b_instruct": _Preset(
        mm=((3584, 3584), (37888, 3584), (3584, 18944)),
        addmm=((4608, 3584),),
        logits=((152064, 3584),),
    ),
}


def load_layers(model: str, tp: int = 1, ep: int = 1) -> list[Layer]:
    """One rank's layers, from a model's folder, its config.json, or else a preset's name."""
    return find_model(model, tp, ep).layers(tp, ep)


def find_model(model: str, tp: int = 1, ep: int = 1) -> Model:
    """As `load_model`, but also by a preset's name, which is refused if it is to be split."""
    is_path = os.path.isfile(model) or os.path.exists(os.path.join(model, "config.json"))
    if model in PRESETS and not is_path:
        if (tp, ep) != (1, 1):
            raise InputError(
                f"the preset {model} has fixed shapes, which --tp and --ep cannot split; "
                "give the model's folder"
            )
        return _as_model(PRESETS[model])
    if not os.path.exists(model):
        raise InputError(f"{why_unknown(model)}; or give a preset: {', '.join(PRESETS)}")
    return load_model(model)


def _as_model(preset: _Preset) -> Model:
    def weights(name: str, kind: Kind, bias: Bias) -> list[Weight]:
        return [Weight(name, n, k, kind, bias=bias) for n, k in getattr(preset, name)]

    dense = weights("mm", "dense", "none") + weights("addmm", "dense", "full")
    return Model((*dense, *weights("logits", "lm_head", "none")), None, 0)
