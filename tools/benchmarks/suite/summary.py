"""Geometric means of the benchmark's rows, as Markdown tables."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import TypedDict

from . import cases


class Row(TypedDict):
    """The fields of a Case, and what was measured."""

    op: str
    variant: str
    m: int
    n: int
    k: int
    groups: int
    regime: str
    model: str
    top_k: int
    us: dict[str, float]
    config: str
    fastest: dict[str, str]  # The setting that each time is of.
    error: dict[str, float]
    left_out: dict[str, str]  # Why, by contender and setting.


class Results(TypedDict):
    device: str
    rows: list[Row]


OURS = "paddle_tune"
# Against several contenders, a cell counts its fastest.
RIVALS = {
    "Humming": ["humming"],
    "cuBLAS": ["cublas"],
    "Marlin": ["marlin"],
    "Machete": ["machete"],
    "cuBLASLt fp8": ["cublaslt_fp8"],
    "the faster of those": ["humming", "cublaslt_fp8"],
    "cuBLASLt fp8, fast accumulation": ["cublaslt_fp8_fast"],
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
COLUMNS = ["one token", "decode", "mid", "between", "prefill", "all"]
Ratio = Callable[[Row], float | None]


def notify(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def merged(runs: Iterable[Results]) -> Results:
    """Of a cell that several runs have, the last one's row."""
    runs = list(runs)
    if len(devices := {run["device"] for run in runs}) > 1:
        raise ValueError(f"these rows are from several cards, {sorted(devices)}; give one's files")
    rows = {tuple(map(row.get, cases.Case._fields)): row for run in runs for row in run["rows"]}
    return {"device": devices.pop(), "rows": list(rows.values())}


def lines_of(row: Row) -> str:
    sizes = f"{row['groups']}x{row['m']}x{row['n']}x{row['k']}"
    times = " ".join(f"{name}={us:.1f}" for name, us in row["us"].items())
    reasons = (f"\n  leaving out {name}: {reason}" for name, reason in row["left_out"].items())
    return f"{row['op']} {row['variant']} {sizes}: {times}{''.join(reasons)}"


def markdown(header: list[str], lines: list[list[str]]) -> str:
    whole = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in whole) if lines else ""


def ratio_of(names: Sequence[str], base: str = OURS) -> Ratio:
    """The time of the fastest of the names, over the base's."""

    def ratio(row: Row) -> float | None:
        us = row["us"]
        return min(us[name] for name in names) / us[base] if {*names, base} <= us.keys() else None

    return ratio


def label_of(row: Row) -> str:
    """The variant, and which shapes or models other than the usual ones."""
    variant, shape = row["variant"].removesuffix("_between"), (row["n"], row["k"])
    if row["op"] in cases.DENSE_OPS and shape not in cases.LAYER_SET:
        return f"{variant}, {'second set' if shape in cases.SECOND_SET else 'other shapes'}"
    return variant if row["model"] in ("", *cases.MOE_MODELS) else f"{variant}, other models"


def _columns_of(row: Row) -> Iterator[str]:
    yield "between" if row["variant"].endswith("_between") else row["regime"]
    if row["op"] in cases.MOE_OPS and row["m"] <= (8 if row["top_k"] == 1 else 1):
        yield "one token"
    if row["op"] in ("fp8_block", "mlp"):
        yield "all"


def _figure(ratios: list[float | None], worst: Callable[[list[float]], float]) -> str:
    if not (known := [ratio for ratio in ratios if ratio]):
        return ""
    share = f", {len(known)} of {len(ratios)} cells" if len(known) < len(ratios) else ""
    return f"{geometric_mean(known):.3f} ({worst(known):.2f}){share}"


def _lines(
    rows: Iterable[Row], rival: str, ratio: Ratio, worst: Callable[[list[float]], float] = min
) -> Iterator[dict[str, str]]:
    found: dict[str, dict[str, list[float | None]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for column in _columns_of(row):
            found[label_of(row)][column].append(ratio(row))
    for label, columns in found.items():
        figures = {column: _figure(ratios, worst) for column, ratios in columns.items()}
        if any(figures.values()):
            yield {"variant": label, "beside": rival, **figures}


def _table(op: str, rows: list[Row]) -> str:
    def sizes(row: Row) -> tuple[int, ...]:
        return row["groups"], row["m"], row["n"], row["k"], row["top_k"]

    ours = {(row["variant"], sizes(row)): row["us"].get(OURS) for row in rows}

    def zero_point_cost(row: Row) -> float | None:
        plain = ours.get((row["variant"].removesuffix("_zeros"), sizes(row)))
        return row["us"][OURS] / plain if plain and OURS in row["us"] else None

    lines = [line for name, it in RIVALS.items() for line in _lines(rows, name, ratio_of(it))]
    for rival in "Marlin", "Humming":
        ratio = ratio_of(RIVALS[rival], "paddle_tune_portable")
        lines += _lines(rows, f"{rival}, with our portable kernel", ratio)
    zeros = [row for row in rows if row["variant"].endswith("_zeros")]
    lines += _lines(zeros, "time over no zero points", zero_point_cost, max)
    lines += _lines(rows, "time over its GEMMs", ratio_of([OURS], "paddle_tune_gemms"), max)
    lines += _lines(rows, "float16's time over this", ratio_of(["paddle_tune_float16"]), max)
    columns = ["beside", *(it for it in COLUMNS if any(line.get(it) for line in lines))]
    figures = [[line["variant"], *(line.get(it, "") for it in columns)] for line in lines]
    return markdown([op, *columns], figures)


def tables(results: Results) -> str:
    title = f"Speed-up of paddle_tune on {results['device']}: geometric mean (worst cell)."
    by_op = (_table(op, [row for row in results["rows"] if row["op"] == op]) for op in cases.OPS)
    return "\n\n".join(filter(None, [title, *by_op]))
