"""The tables of model_blocks.py."""

from statistics import mean

from ..summary import Row, markdown
from .models import MODELS

RIVALS = {"paddle_tune_untuned": "untuned", "humming": "Humming", "cublas_bf16": "bfloat16"}
MLPS = {"paddle_tune": "whole MLP", "paddle_tune_from_fp8": "without the first quantisation"}


def _ratio(row: Row, name: str, base: str) -> float | None:
    return row["us"][name] / row["us"][base] if {name, base} <= row["us"].keys() else None


def _figure(row: Row, name: str, base: str, divisor: int = 1) -> str:
    if name not in row["us"]:
        return ""
    ratio = None if name == base else _ratio(row, name, base)
    return f"{row['us'][name] / divisor:.1f}" + (f" ({ratio:.2f})" if ratio else "")


def blocks_table(rows: list[Row]) -> str:
    lines = []
    for row in (row for row in rows if row["op"] == "blocks"):
        model, ours = MODELS[row["model"]], row["us"].get("paddle_tune")
        names = ["paddle_tune", *RIVALS]
        figures = [_figure(row, name, "paddle_tune", model.timed_blocks) for name in names]
        whole = f"{ours / model.timed_blocks * model.layers / 1e3:.2f}" if ours else ""
        lines.append([model.title, str(row["m"]), *figures, whole])
    header = ["us a block (over ours)", "tokens", "paddle_tune", *RIVALS.values()]
    return markdown([*header, "ours for all layers, ms"], lines)


def mlp_table(rows: list[Row]) -> str:
    rows, base = [row for row in rows if row["op"] == "mlp"], "paddle_tune_gemms"
    lines = [
        [f"I = {row['n']}", str(row["m"]), *(_figure(row, name, base) for name in [base, *MLPS])]
        for row in rows
    ]

    def average(name: str) -> str:
        ratios = [ratio for row in rows if (ratio := _ratio(row, name, base))]
        share = f", {len(ratios)} of {len(rows)} rows" if len(ratios) < len(rows) else ""
        return f"{mean(ratios):.3f} ({max(ratios):.2f}){share}" if ratios else ""

    lines += [["mean (worst)", "", "", *map(average, MLPS)]] if rows else []
    return markdown(["us (over the GEMMs)", "M", "two GEMMs", *MLPS.values()], lines)
