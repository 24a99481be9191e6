"""Which variant of our ops runs each layer of a quantised model."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_tune.errors import InputError
from paddle_tune.models.fields import Fields
from paddle_tune.models.module_names import ModuleNames
from paddle_tune.models.sharding import Layer, Model, Weight

if TYPE_CHECKING:
    from paddle_tune.checkpoint import Variant

_QUANTIZED = ("dense", "expert")  # The kinds that a checkpoint may hold so.


def quantized_layers(model: Model, tp: int = 1, ep: int = 1) -> list[Layer]:
    """`model.layers(tp, ep)`, each with the variant that the checkpoint reader gives it.

    A shape that the model holds in several variants is listed once for each. An unsupported
    variant is the layer's `problem`. Without quantisation settings, every variant is None.
    """
    plain = model.layers(tp, ep)
    if not model.config or not _may_have_settings(model.config):
        return plain
    from paddle_tune.checkpoint import Checkpoint, Variant  # Slow to import.

    if not (checkpoint := Checkpoint(model.config)).quantization:
        return plain
    stored: list[str] = []
    with suppress(InputError):  # load_model has said that the files are of no use.
        stored = list(checkpoint.layers) if checkpoint.has_tensors else []
    names = ModuleNames(Fields(model.config), model, stored, checkpoint.quantization.ignored_names)

    weights_by_variant: dict[Variant, list[Weight]] = {}
    for weight in model.weights:
        variants = [Variant("unquantized")]
        if weight.kind in _QUANTIZED:
            k_share = _k_share(model, weight, tp, ep)
            variants = [checkpoint.variant(module, k_share) for module in names.of(weight)]
        for variant in dict.fromkeys(variants):
            weights_by_variant.setdefault(variant, []).append(weight)

    layers = []
    for variant, weights in weights_by_variant.items():
        for layer in replace(model, weights=tuple(weights)).layers(tp, ep):
            layer = replace(layer, variant=variant)
            layers.append(replace(layer, problem=layer.problem or _problem(layer)))
    order = [weight.name for weight in model.weights]
    return sorted(layers, key=lambda layer: order.index(layer.name.partition("+")[0]))


def _may_have_settings(config: str) -> bool:
    in_config = Fields(config).find("quantization_config", "compression_config")
    return bool(in_config) or any(Path(config).parent.glob("*quant*_config.json"))


def _k_share(model: Model, weight: Weight, tp: int, ep: int) -> int:
    """An expert's two GEMMs take one groupsize, so both follow the down projection's K."""
    if weight.kind == "expert":
        down = weight.name.rpartition(".")[0] + ".down_proj"
        weight = next(it for it in model.weights if it.name == down)
    is_split = tp > 1 and isinstance(weight.k, tuple) and (weight.kind != "expert" or ep == 1)
    return weight.shape(tp)[1] if is_split else 0


def rank_layers(
    model: Model,
    tp: int = 1,
    ep: int = 1,
    *,
    experts: int | None = None,
    unfused: bool = False,
    override: "Variant | None" = None,
    notify: Callable[[str], None] = lambda message: None,
) -> list[Layer]:
    """`quantized_layers`, as the commands' flags change it.

    `experts` is this rank's count. `override` is for every dense and expert layer, whatever the
    checkpoint says; `notify` hears of it where they differ.
    """
    model = model.unfused() if unfused else model
    model = model if experts is None else model.with_experts_on_a_rank(experts, ep)
    if override is None:
        return quantized_layers(model, tp, ep)
    with suppress(InputError):  # Settings that cannot be read are a reason to override them.
        if others := by_variant(
            it for it in quantized_layers(model, tp, ep) if it.variant != override
        ):
            notify(f"taking every layer as {override.name}, though the checkpoint has {others}")
    layers = model.layers(tp, ep)
    return [replace(it, variant=override) if it.kind in _QUANTIZED else it for it in layers]


def without_variants(layers: Iterable[Layer]) -> list[Layer]:
    """As if the checkpoint had no quantisation settings."""
    return [
        replace(it, variant=None, problem="" if it.problem == _problem(it) else it.problem)
        for it in layers
    ]


def by_variant(layers: Iterable[Layer]) -> str:
    """Such as "qkv_proj, o_proj as int4.g128; down_proj as unquantized"."""
    names: dict[str, list[str]] = {}
    for layer in layers:
        if layer.variant and layer.kind in _QUANTIZED:
            names.setdefault(layer.variant.name, []).append(layer.name)
    return "; ".join(f"{', '.join(each)} as {variant}" for variant, each in names.items())


def _problem(layer: Layer) -> str:
    """What its variant alone has against it."""
    cause = layer.variant.problem if layer.variant else ""
    return cause and f"layer {layer.name}: {cause}"
