"""From a model's config.json to the GEMM shapes that each rank runs."""

from paddle_tune.models.architecture import load_model
from paddle_tune.models.presets import load_layers
from paddle_tune.models.sharding import Layer, Model
from paddle_tune.models.variants import quantized_layers

__all__ = ["Layer", "Model", "load_layers", "load_model", "quantized_layers"]
