"""Geometric means of the benchmark's rows, as Markdown tables."""

import sys
from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import TypedDict

from . import cases


class Row(TypedDict):
    """The fields of a Case, and what was measured. The first release wrote none after `config`."""

    op: str
    variant: str
    m: int
    n: int
    k: int
    groups: int
    us: dict[str, float]
    config: str
    regime: str
    model: str
    top_k: int
    fastest: dict[str, str]  # The setting that each time is of.
    error: dict[str, float]
    left_out: dict[str, str]  # Why, by contender and setting.


class Results(TypedDict):
    device: str
    rows: list[Row]


# Against several contenders, a cell counts its fastest.
RIVALS = {
    "faster peer": ["humming", "cublaslt_fp8"],
    "cuBLASLt fp8": ["cublaslt_fp8"],
    "cuBLASLt fp8, fast accumulation": ["cublaslt_fp8_fast"],
    "Humming": ["humming"],
    "MSLK": ["mslk"],
    "DeepGEMM": ["deepgemm"],
    "cuBLAS bfloat16": ["cublas_bf16"],
    "copy": ["memcpy", "copy_kernel"],
    "our fp8": ["paddle_tune_fp8"],
    "read floor": ["read_floor"],
    "floor": ["floor"],
    "untuned": ["paddle_tune_untuned"],
    "our best": ["paddle_tune_best"],
}
HEADLINES = [
    ("per channel, over cuBLASLt fp8", "channel", "cublaslt_fp8"),
    ("per channel, over Humming", "channel", "humming"),
    ("groupsize 128, over cuBLASLt fp8", "g128", "cublaslt_fp8"),
    ("groupsize 128, over Humming", "g128", "humming"),
]
ROUNDED_HEADLINES = [
    ("rounded groupsize 128, over cuBLASLt fp8", "g128_rounded", "cublaslt_fp8"),
    ("rounded groupsize 128, over its fast accumulation", "g128_rounded", "cublaslt_fp8_fast"),
]


def notify(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def lines_of(row: Row) -> str:
    sizes = f"{row['groups']}x{row['m']}x{row['n']}x{row['k']}"
    times = " ".join(f"{name}={us:.1f}" for name, us in row["us"].items())
    reasons = (f"\n  leaving out {name}: {reason}" for name, reason in row["left_out"].items())
    return f"{row['op']} {row['variant']} {sizes}: {times}{''.join(reasons)}"


def select(
    rows: Iterable[Row],
    op: str,
    variant: str,
    shapes: Sequence[tuple[int, int]] = (),
    sizes: Sequence[int] = (),
) -> list[Row]:
    return [
        row
        for row in rows
        if (row["op"], row["variant"]) == (op, variant)
        and "paddle_tune" in row["us"]
        and (not shapes or (row["n"], row["k"]) in shapes)
        and (not sizes or row["m"] in sizes)
    ]


def speedups(rows: Iterable[Row], rivals: Sequence[str]) -> list[float]:
    return [
        min(row["us"][name] for name in rivals) / row["us"]["paddle_tune"]
        for row in rows
        if all(name in row["us"] for name in rivals)
    ]


def markdown(header: list[str], lines: list[list[str]]) -> str:
    whole = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in whole) if lines else ""


def _figure(rows: list[Row], rivals: Sequence[str]) -> str:
    if not (ratios := speedups(rows, rivals)):
        return ""
    share = f", {len(ratios)} of {len(rows)} cells" if len(ratios) < len(rows) else ""
    return f"{geometric_mean(ratios):.3f} ({min(ratios):.2f}){share}"


def _table(title: str, selections: dict[str, list[Row]]) -> str:
    every_row = [row for rows in selections.values() for row in rows]
    columns = {name: rivals for name, rivals in RIVALS.items() if speedups(every_row, rivals)}
    lines = [
        [label, *(_figure(rows, rivals) for rivals in columns.values())]
        for label, rows in selections.items()
        if rows
    ]
    return markdown([title, *columns], lines)


def _headlines(rows: list[Row]) -> str:
    lines = []
    for label, variant, rival in HEADLINES + ROUNDED_HEADLINES:
        figures = [
            _figure(select(rows, "fp8int4", variant, cases.LAYER_SET, sizes), [rival])
            for sizes in cases.REGIMES.values()
        ]
        lines += [[label, *figures]] if any(figures) else []
    return markdown(["fp8 x int4", *cases.REGIMES], lines)


def _zero_point_cost(rows: list[Row]) -> str:
    parts = []
    for regime, sizes in cases.REGIMES.items():
        plain, zeros = (
            [r["us"]["paddle_tune"] for r in select(rows, "fp8int4", name, cases.LAYER_SET, sizes)]
            for name in ("g128", "g128_zeros")
        )
        if plain and len(plain) == len(zeros):
            parts.append(f"{regime} {geometric_mean(zeros) / geometric_mean(plain) - 1:.0%}")
    return f"Zero points cost: {', '.join(parts)}." if parts else ""


def _by_regime(
    rows: list[Row], op: str, variants: list[str], shapes: Sequence[tuple[int, int]] = ()
) -> dict[str, list[Row]]:
    return {
        f"{variant}, {regime}": [
            row
            for row in select(rows, op, variant, shapes)
            if row.get("regime", cases.regime_of(row["m"])) == regime
        ]
        for variant in variants
        for regime in cases.REGIMES
    }


def tables(results: Results) -> str:
    rows, int4, sixteen_bit = results["rows"], cases.INT4_VARIANTS, cases.SIXTEEN_BIT_VARIANTS

    def by_variant(op: str, variants: Iterable[str]) -> dict[str, list[Row]]:
        return {variant: select(rows, op, variant) for variant in variants}

    sections = [
        f"Speed-up of paddle_tune on {results['device']}: geometric mean (worst cell).",
        _headlines(rows),
        _table("layer set", _by_regime(rows, "fp8int4", int4, cases.LAYER_SET)),
        _table("second set", _by_regime(rows, "fp8int4", int4, cases.SECOND_SET)),
        _table("between the rungs", by_variant("fp8int4", cases.BETWEEN_VARIANTS)),
        _zero_point_cost(rows),
        _table(
            "bfloat16 activations",
            _by_regime(rows, "mixed_mm", sixteen_bit[:2])
            | _by_regime(rows, "matmul", sixteen_bit[2:]),
        ),
        _table("fp8 block", by_variant("fp8_block", cases.GROUPS_AND_ROWS)),
        _table("gather_rows", by_variant("gather_rows", cases.GATHER_VARIANTS)),
        _table("4-bit experts", _by_regime(rows, "fp8int4_grouped", cases.GROUPED_VARIANTS)),
        _table("MXFP4, layer set", _by_regime(rows, "fp8fp4", ["dense"], cases.LAYER_SET)),
        _table("MXFP4, second set", _by_regime(rows, "fp8fp4", ["dense"], cases.SECOND_SET)),
        _table("MXFP4 experts", _by_regime(rows, "fp8fp4_grouped", ["offsets"])),
        _table("MoE layer", _by_regime(rows, "moe", cases.MOE_VARIANTS)),
    ]
    return "\n\n".join(filter(None, sections))
