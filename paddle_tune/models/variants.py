"""Which variant of our ops runs each layer of a quantised model."""

from contextlib import suppress
from dataclasses import replace

from paddle_tune.errors import InputError
from paddle_tune.models.fields import Fields
from paddle_tune.models.module_names import ModuleNames
from paddle_tune.models.sharding import Layer, Model, Weight


def quantized_layers(model: Model, tp: int = 1, ep: int = 1) -> list[Layer]:
    """`model.layers(tp, ep)`, each with the variant that the checkpoint reader gives it.

    A shape that the model holds in several variants is listed once for each. An unsupported
    variant is the layer's `problem`. Without quantisation settings, every variant is None.
    """
    from paddle_tune.checkpoint import Checkpoint, Variant  # Slow to import.

    plain = model.layers(tp, ep)
    if not model.config or not (checkpoint := Checkpoint(model.config)).quantization:
        return plain
    stored: list[str] = []
    with suppress(InputError):  # load_model has said that the files are of no use.
        stored = list(checkpoint.layers) if checkpoint.has_tensors else []
    names = ModuleNames(Fields(model.config), model, stored, checkpoint.quantization.ignored_names)

    by_variant: dict[Variant, list[Weight]] = {}
    for weight in model.weights:
        variants = [Variant("unquantized")]
        if weight.kind in ("dense", "expert"):
            k_share = _k_share(model, weight, tp, ep)
            variants = [checkpoint.variant(module, k_share) for module in names.of(weight)]
        for variant in dict.fromkeys(variants):
            by_variant.setdefault(variant, []).append(weight)

    layers = []
    for variant, weights in by_variant.items():
        for layer in replace(model, weights=tuple(weights)).layers(tp, ep):
            problem = variant.problem and f"layer {layer.name}, tp={tp}: {variant.problem}"
            layers.append(replace(layer, variant=variant, problem=layer.problem or problem))
    order = [weight.name for weight in model.weights]
    return sorted(layers, key=lambda layer: order.index(layer.name.partition("+")[0]))


def _k_share(model: Model, weight: Weight, tp: int, ep: int) -> int:
    """An expert's two GEMMs take one groupsize, so both follow the down projection's K."""
    if weight.kind == "expert":
        down = weight.name.rpartition(".")[0] + ".down_proj"
        weight = next(it for it in model.weights if it.name == down)
    is_split = tp > 1 and isinstance(weight.k, tuple) and (weight.kind != "expert" or ep == 1)
    return weight.shape(tp)[1] if is_split else 0
