"""A mixture-of-experts layer, and the step between its GEMMs."""

import math
from typing import NamedTuple

from paddle_tune.frontend.arguments import wrong_type
from paddle_tune.frontend.base import OpsBase, Tensor


class Swiglu(NamedTuple):
    """gate * sigmoid(alpha * gate) * (up + up_offset), with gate at most `limit` and up within it.

    The defaults give silu(gate) * up. gpt-oss has Swiglu(alpha=1.702, limit=7.0, up_offset=1.0).
    """

    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0


PLAIN_SWIGLU = Swiglu()
_EXPERTS = "(weight, scale), (weight, scale, zero_points) or what pack_mxfp4 returns"


def checked_activation(activation: Swiglu) -> Swiglu:
    # Paddle's to_static hands on a named tuple as a plain one.
    if not isinstance(activation, tuple | list) or len(activation) != len(PLAIN_SWIGLU):
        raise wrong_type("activation", activation, "an ops.Swiglu(alpha, limit, up_offset)")
    return activation


class MoeOps(OpsBase[Tensor]):
    def swiglu_fp8(
        self, x: Tensor, groupsize: int = -1, *, activation: Swiglu = PLAIN_SWIGLU
    ) -> tuple[Tensor, Tensor]:
        """silu(first half) * second half of x [...,2I], quantised as `quantize_fp8` does."""
        out, scales = self.call("swiglu_fp8", x, groupsize, *checked_activation(activation))
        return out, scales

    def moe(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: tuple[Tensor, ...],
        down: tuple[Tensor, ...],
        *,
        groupsize: int = -1,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: Swiglu = PLAIN_SWIGLU,
    ) -> Tensor:
        """out[t] = sum_j topk_weights[t,j] * down_e(swiglu(gate_up_e(x[t]))), e = topk_ids[t,j].

        x and the result are bfloat16 or float16 [T,H]. An id outside 0..E-1 adds nothing.
        gate_up (N = 2I, the gate half first) and down are stacks of experts: (weight, scale) or
        (weight, scale, zero_points) for int4, or what `quantize_fp8_blocks` or `pack_mxfp4`
        returns. 4-bit experts may have biases, [E,2I] and [E,H].
        """
        first, first_scale, first_zeros, first_tables = self._experts("gate_up", gate_up)
        second, second_scale, second_zeros, second_tables = self._experts("down", down)
        required = x, topk_ids, topk_weights, first, first_scale, second, second_scale
        optional = first_zeros, second_zeros, first_tables, second_tables, gate_up_bias, down_bias
        return self.call("moe", *required, *optional, groupsize, *checked_activation(activation))[0]

    def _experts(
        self, name: str, given: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The weight, scale, zero points and table offsets."""
        if isinstance(given, tuple | list) and len(given) == 3 and given[2] is None:
            given = given[:2]
        weight, second, *third = self.checked.tensors(name, given, (2, 3), _EXPERTS)
        if not third:
            return weight, second, None, None
        if self.dtype_of(second) == "uint8":
            return weight, third[0], None, second
        return weight, second, third[0], None
