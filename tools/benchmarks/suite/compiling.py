"""Has the peers compile their kernels in parallel, into their own caches on disk.

One after another, at seconds a kernel, that would take longer than all the timing. A kernel that
fails here is tried again, and reported, by the row that needs it.
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress

import torch

from .cases import Case
from .trial import trial_class


def _call_deepgemm(case: Case) -> None:
    try:
        for contender in trial_class(case)(case).peers()["deepgemm"]().values():
            contender.call(0)
        torch.cuda.synchronize()
    finally:
        torch.cuda.empty_cache()


def compile_deepgemm(cases: list[Case], jobs: int) -> None:
    """It compiles only in a call, so each process holds one case's operands."""
    cases = [case for case in cases if case.op == "fp8_block" or case.variant == "fp8"]
    if jobs > 1 and len(cases) > 1:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            for case in cases:
                pool.submit(_call_deepgemm, case)


def compile_humming(cases: list[Case], jobs: int) -> None:
    """It runs its compiler as a program, so threads are enough."""
    from . import humming_peer

    distinct: dict[object, Callable[[], object]] = {}
    for case in cases:
        is_four_bit = case.op.startswith(("fp8int4", "fp8fp4", "moe"))
        if is_four_bit and case.variant not in ("fp8", "g128_zeros"):
            with suppress(Exception):
                distinct.update(humming_peer.compile_jobs(case))
    with ThreadPoolExecutor(jobs) as pool:
        for job in distinct.values():
            pool.submit(job)
    torch.cuda.synchronize()


COMPILERS = {"humming": compile_humming, "deepgemm": compile_deepgemm}
