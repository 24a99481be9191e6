"""The layer set's speed-up against M."""

from pathlib import Path
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure

from . import cases, summary


def plot(results: summary.Results, path: Path) -> None:
    sizes = [m for regime in cases.REGIMES.values() for m in regime]
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, variant, rival in summary.HEADLINES:
        points = {
            m: geometric_mean(ratios)
            for m in sizes
            if (rows := summary.select(results["rows"], "fp8int4", variant, cases.LAYER_SET, [m]))
            and (ratios := summary.speedups(rows, [rival]))
        }
        axes.plot(list(points), list(points.values()), marker="o", label=label)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [str(m) for m in sizes])
    axes.set(xlabel="M (tokens)", ylabel="speed-up")
    axes.set_title(f"fp8 x int4, Llama-3.1-8B layers, {results['device'].replace('_', ' ')}")
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "paddle_tune"}):
        figure.savefig(path, metadata={"Date": None})
