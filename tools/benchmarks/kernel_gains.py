"""Measures what dense calls lose with only one of the two mixed-input kernels for Hopper.

Both get their leading candidates, which are timed side by side.
"""

import argparse
import sys
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median

sys.path.append(str(Path(__file__).resolve().parents[2]))  # For a build in place.

from stage_gains import DENSE_SIZES

from paddle_tune import _core, tuning
from paddle_tune.cli import guarded
from paddle_tune.printing import print_table
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning.arena import Arena
from paddle_tune.tuning.device_runner import DeviceRunner
from paddle_tune.tuning.search import final_calls

PACKINGS = "int4_fp8", "int4_16bit"
REGIMES = {"decode": (1, 16), "mid": (48, 200, 450), "prefill": (1100, 3000)}
CANDIDATES, ROUNDS = 16, 4


def fixed_and_adaptive_us(arena: Arena, packing: str, *sizes: int) -> list[float]:
    key = TuningKey(_core.gemm_op(packing, 128), *sizes)
    # A dense call is offered few adaptive tiles, but a call of one expert has nothing else.
    one_expert = _core.gemm_op(packing, 128, False, "offsets", 1)
    ranked = _core.ranking(*key, arena.device)
    configs = dict(ranked + _core.ranking(one_expert, *sizes, arena.device))
    kernels = [
        [it for it in configs if "wgmma" in it and ("adaptive" in it) == adaptive][:CANDIDATES]
        for adaptive in (False, True)
    ]
    runner = DeviceRunner(arena, tuning.describe, key, "bfloat16")
    us = runner.time([*kernels[0], *kernels[1]], ROUNDS, final_calls(ranked[0][1]))
    return [min(median(us[it]) for it in configs) for configs in kernels]


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    arena, rows = Arena(tuning.resolve_device()[0]), []
    for packing, (regime, ms) in product(PACKINGS, REGIMES.items()):
        times = [fixed_and_adaptive_us(arena, packing, m, *it) for it in DENSE_SIZES for m in ms]
        losses = [[us[alone] / min(us) for us in times] for alone in (0, 1)]
        rows.append(
            [packing, regime, *(f"{geometric_mean(it):.3f} ({max(it):.2f})" for it in losses)]
        )
    print("Time over that with both kernels: the geometric mean, then the worst call.")
    print_table(["packing", "regime", "fixed tiles alone", "adaptive tiles alone"], rows)
    return 0


if __name__ == "__main__":
    sys.exit(guarded(main))
