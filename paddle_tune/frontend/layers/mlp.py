"""Two linear layers and the gate between them, as one op with the same tuning keys."""

from typing import Any

from paddle_tune.frontend.activations import Activation
from paddle_tune.frontend.gemm import DENSE
from paddle_tune.frontend.layers.linear import LinearLayer


def why_apart(gate_up: LinearLayer, down: LinearLayer, dtype: str) -> str | None:
    """Why `mlp` is not for these layers and an x of this dtype."""
    for layer in gate_up, down:
        if layer._has_steps or layer._settings["padded_n"]:
            return "a projection is padded, or reorders, scales or rotates its input"
    shapes = (gate_up.in_features, gate_up.out_features), (down.in_features, down.out_features)
    return why_gemms_apart(shapes, (gate_up.input_format, down.input_format), dtype)


def why_gemms_apart(shapes: Any, input_formats: tuple[str, str], dtype: str) -> str | None:
    """The same for two bare GEMMs, gate_up's first. Each shape is (K, N)."""
    (hidden, width), (intermediate, out) = shapes
    if width != 2 * intermediate or hidden != out:
        return "its projections are not (H, 2I) and (I, H)"
    if input_formats[0] != input_formats[1]:
        return "its projections take different activations"
    # The op would round float32 sums once more, and take one more launch to scale float16 rows.
    if dtype != "bfloat16" and (dtype != "float16" or input_formats[1] != "fp8"):
        return "only bfloat16 is fused, and float16 with fp8 activations"
    return None


def mlp(gate_up: LinearLayer, down: LinearLayer, activation: Activation, x: Any) -> Any:
    """down(activation(gate_up(x))), or None where the layers must run apart."""
    shared = gate_up._shared
    dtype = shared.result_dtype(x, "")
    if gate_up._missing or down._missing or why_apart(gate_up, down, dtype):
        return None
    weights, biases = (gate_up._operand(""), down._operand("")), (gate_up.bias, down.bias)
    return shared.feed_forward(x, *weights, biases, None, DENSE, activation, (dtype, dtype))
