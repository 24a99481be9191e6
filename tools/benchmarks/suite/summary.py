"""Geometric means of the benchmark's rows, as Markdown tables."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import TypedDict

from . import cases


class Row(TypedDict):
    op: str
    variant: str
    m: int
    n: int
    k: int
    groups: int
    us: dict[str, float]
    config: str


class Results(TypedDict):
    device: str
    rows: list[Row]


# Against several contenders, a cell counts its fastest.
RIVALS = {
    "faster peer": ["humming", "cublaslt_fp8"],
    "cuBLASLt fp8": ["cublaslt_fp8"],
    "Humming": ["humming"],
    "DeepGEMM": ["deepgemm"],
    "cuBLAS bfloat16": ["cublas_bf16"],
    "copy": ["memcpy", "copy_kernel"],
    "read floor": ["read_floor"],
    "untuned": ["paddle_tune_untuned"],
}


def line_of(row: Row) -> str:
    times = " ".join(f"{name}={us:.1f}" for name, us in row["us"].items())
    return f"{row['variant']} {row['groups']}x{row['m']}x{row['n']}x{row['k']}: {times}"


def select(
    rows: Iterable[Row], variant: str, shapes: Sequence[tuple[int, int]], sizes: Sequence[int] = ()
) -> list[Row]:
    return [
        row
        for row in rows
        if row["variant"] == variant
        and (row["n"], row["k"]) in shapes
        and (not sizes or row["m"] in sizes)
    ]


def speedups(rows: Iterable[Row], rivals: Sequence[str]) -> list[float]:
    return [
        min(row["us"][name] for name in rivals) / row["us"]["paddle_tune"]
        for row in rows
        if all(name in row["us"] for name in rivals)
    ]


def _table(title: str, selections: dict[str, list[Row]]) -> str:
    selections = {label: rows for label, rows in selections.items() if rows}
    every_row = [row for rows in selections.values() for row in rows]
    columns = {name: rivals for name, rivals in RIVALS.items() if speedups(every_row, rivals)}
    lines = [[title, *columns], ["---"] * (1 + len(columns))]
    for label, rows in selections.items():
        ratios = [speedups(rows, rivals) for rivals in columns.values()]
        lines.append(
            [label, *(f"{geometric_mean(r):.3f} ({min(r):.2f})" if r else "" for r in ratios)]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if selections else ""


def _zero_point_cost(rows: list[Row]) -> str:
    parts = []
    for regime, sizes in cases.REGIMES.items():
        plain, zeros = (
            [row["us"]["paddle_tune"] for row in select(rows, variant, cases.LAYER_SET, sizes)]
            for variant in ("g128", "g128_zeros")
        )
        if plain and len(plain) == len(zeros):
            parts.append(f"{regime} {geometric_mean(zeros) / geometric_mean(plain) - 1:.0%}")
    return f"Zero points cost: {', '.join(parts)}." if parts else ""


def tables(results: Results) -> str:
    rows = results["rows"]
    sections = [f"Speed-up of paddle_tune on {results['device']}: geometric mean (worst cell)."]
    for title, variants, shapes in (
        ("layer set", cases.INT4_VARIANTS, cases.LAYER_SET),
        ("second set", cases.INT4_VARIANTS, cases.SECOND_SET),
        ("bfloat16 activations", cases.SIXTEEN_BIT_VARIANTS, cases.LAYER_SET),
    ):
        selections = {
            f"{variant}, {regime}": select(rows, variant, shapes, sizes)
            for variant in variants
            for regime, sizes in cases.REGIMES.items()
        }
        sections.append(_table(title, selections))
    sections.append(_zero_point_cost(rows))
    layouts = {name: select(rows, name, cases.EXPERT_SHAPES) for name in cases.GROUPS_AND_ROWS}
    sections.append(_table("fp8 block", layouts))
    gathers = {name: select(rows, name, cases.GATHERED_SHAPES) for name in cases.GATHER_VARIANTS}
    sections.append(_table("gather_rows", gathers))
    return "\n\n".join(filter(None, sections))
