"""The block-scaled fp8 GEMMs. Kb = ceil(K/128) and Nb = ceil(N/128).

lhs and rhs are pairs: float8_e4m3fn data and its float32 scales.
"""

from typing import Any

from paddle_tune.frontend.arguments import Checks
from paddle_tune.frontend.base import OpsBase, Tensor

_DENSE, _CONTIGUOUS, _MASKED = range(3)  # As saved programs hold them.


class Fp8BlockOps(OpsBase[Tensor]):
    def fp8_gemm(
        self,
        lhs: tuple[Tensor, Tensor],
        rhs: tuple[Tensor, Tensor],
        out: Tensor,
        *,
        config: str | None = None,
    ) -> None:
        """Writes lhs @ rhs.T into `out`, which is bfloat16 [M,N].

        lhs is ([M,K], [M,Kb]) and rhs is ([N,K], [Nb,Kb]). lhs's scales may have any strides.
        """
        self._block_gemm(_DENSE, lhs, rhs, out, None, 0, config)

    def fp8_grouped_gemm_contiguous(
        self,
        lhs: tuple[Tensor, Tensor],
        rhs: tuple[Tensor, Tensor],
        out: Tensor,
        m_indices: Tensor,
        *,
        config: str | None = None,
    ) -> None:
        """Like `fp8_gemm`, with rhs ([G,N,K], [G,Nb,Kb]) and each row's expert in `m_indices`.

        An expert's rows start at a multiple of 128. Padding has the index -1 and no defined output.
        """
        self._block_gemm(_CONTIGUOUS, lhs, rhs, out, m_indices, 0, config)

    def fp8_grouped_gemm_masked(
        self,
        lhs: tuple[Tensor, Tensor],
        rhs: tuple[Tensor, Tensor],
        out: Tensor,
        masked_m: Tensor,
        expected_m: int,
        *,
        config: str | None = None,
    ) -> None:
        """One `fp8_gemm` an expert, on its first masked_m[g] rows; every operand leads with G.

        `expected_m` is a hint of the usual count. It picks the config and never changes the result.
        """
        self._block_gemm(_MASKED, lhs, rhs, out, masked_m, expected_m, config)

    def _block_gemm(
        self, layout: int, lhs: Any, rhs: Any, out: Any, routing: Any, expected_m: int, config: Any
    ) -> object:
        tensors = block_operands(self.checked, layout, lhs, rhs, out, routing)
        return self.call("fp8_block_gemm", *tensors, layout, expected_m, [], [], config)


def block_operands(
    checked: Checks, layout: int, lhs: Any, rhs: Any, out: Any, routing: Any
) -> tuple[Any, ...]:
    lhs, rhs = checked.data_and_scales("lhs", lhs), checked.data_and_scales("rhs", rhs)
    if layout != _DENSE:
        checked.tensor("masked_m" if layout == _MASKED else "m_indices", routing)
    return *lhs, *rhs, out, routing
