"""The figures that the page and the CSV derive from a winner's record."""

from typing import NamedTuple

from paddle_tune.store.log import Trial, Winner


class Figures(NamedTuple):
    """Each is None where the log cannot give it."""

    us: float | None = None
    untuned_us: float | None = None
    speedup: float | None = None
    roofline_us: float | None = None
    tflops: float | None = None
    gb_per_s: float | None = None
    bucket_speedup: float | None = None


def figures_of(winner: Winner | None) -> Figures:
    if winner is None:
        return Figures()
    limits = (
        (winner.flops, winner.peak_flops_per_second),
        (winner.bytes, winner.peak_bytes_per_second),
    )
    roofline_seconds = max((work / peak for work, peak in limits if peak), default=0)
    values = (
        winner.us,
        winner.untuned_us,
        winner.untuned_us / winner.us,
        roofline_seconds * 1e6,
        winner.flops / winner.us / 1e6,
        winner.bytes / winner.us / 1e3,
        winner.bucket_speedup,
    )
    return Figures(*map(_plausible, values))


class SweepFigures(NamedTuple):
    us: float | None = None
    untuned_us: float | None = None
    speedup: float | None = None
    tflops: float | None = None
    baseline_us: float | None = None
    over_baseline: float | None = None


def sweep_figures_of(trial: Trial | None) -> SweepFigures:
    if trial is None or not (us := trial.us):
        return SweepFigures()
    untuned, baseline = trial.untuned_us, trial.baseline_us
    values = us, untuned, untuned / us, trial.flops / us / 1e6, baseline, baseline / us
    return SweepFigures(*map(_plausible, values))


def _plausible(value: float) -> float | None:
    # Beyond these bounds a figure comes from a damaged log, and would wreck a plot's axes.
    return value if 1e-9 < value < 1e12 else None
