"""The layer set's speed-up against M, on the rungs and between them."""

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
        rows = [
            row
            for row in results["rows"]
            if row["op"] == "fp8int4"
            and row["variant"] in (variant, f"{variant}_between")
            and (row["n"], row["k"]) in cases.LAYER_SET
        ]
        points = {
            m: geometric_mean(ratios)
            for m in sorted({row["m"] for row in rows})
            if (ratios := summary.speedups([row for row in rows if row["m"] == m], [rival]))
        }
        axes.plot(list(points), list(points.values()), marker=".", label=label)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [str(m) for m in sizes])
    axes.set(xlabel="M (tokens)", ylabel="speed-up")
    axes.set_title(f"fp8 x int4, Llama-3.1-8B layers, {results['device'].replace('_', ' ')}")
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "paddle_tune"}):
        figure.savefig(path, metadata={"Date": None})
