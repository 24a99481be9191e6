"""The layers, for any framework. Its own classes add `PackedLayer`'s hooks and its base class."""

from paddle_tune.frontend.layers.linear import LinearLayer
from paddle_tune.frontend.layers.moe import MoeLayer
from paddle_tune.frontend.layers.packed import PackedLayer

__all__ = ["LinearLayer", "MoeLayer", "PackedLayer"]
