"""Has the peers compile their kernels in parallel, into their own caches on disk.

One after another, at seconds a kernel, that would take longer than all the timing.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

from .cases import REGIMES, Case

_PEERS = {"fp8_block": "deep_gemm", "fp8int4": "humming"}


def _call_peers(cases: list[Case]) -> None:
    import torch

    from .running import CONTENDERS

    for case in cases:
        for peer in CONTENDERS[case.op].Trial(case).peers().values():
            peer.call(0)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def compile_peers(cases: list[Case], jobs: int) -> None:
    # Cases that share weights, and most of their kernels, go to one process.
    batches: dict[object, list[Case]] = {}
    for case in cases:
        if case.op in _PEERS and find_spec(_PEERS[case.op]):
            int4_key = case.n, case.k, case.variant.split("_")[0], case.m in REGIMES["prefill"]
            batches.setdefault(int4_key if case.op == "fp8int4" else case, []).append(case)
    if jobs > 1 and len(batches) > 1:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(_call_peers, batches.values()))
