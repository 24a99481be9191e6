"""The GPU's activation quantiser gives the reference's very bits."""

import numpy as np
import pytest
import reference
from gpu_tensors import gpu, torch

from paddle_tune import _core


@pytest.mark.parametrize("dtype", list(reference.DTYPES))
@pytest.mark.parametrize("groupsize", [-1, 128])
@pytest.mark.parametrize(("m", "k"), [(1, 16), (37, 448), (130, 4096), (3, 53264)])
def test_same_bits_as_the_reference(rng, m, k, groupsize, dtype):
    x = rng.normal(size=(m, k)) * 10.0 ** rng.integers(-3, 3, (m, 1))
    x[m // 2 + 1 :: 7] = 0
    x = x.astype(reference.DTYPES[dtype])
    values, scales = map(gpu, reference.quantize_fp8(x, groupsize))
    out = torch.full((m, k), 0xFF, dtype=torch.uint8, device="cuda")
    out_scales = torch.full_like(scales, np.nan)
    _core.quantize_fp8(gpu(x), out.view(values.dtype), out_scales, groupsize=groupsize)
    assert torch.equal(out_scales, scales)
    assert torch.equal(out, values.view(torch.uint8))
