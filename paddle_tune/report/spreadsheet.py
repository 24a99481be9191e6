"""The report as CSV: a row for each entry, then one for each failure."""

import csv
import io
from collections.abc import Sequence

from paddle_tune.report.figures import Figures, figures_of, sweep_figures_of
from paddle_tune.store.results import Results, SweepResult

_COLUMNS = ("device", "op", "m", "n", "k", "status", "config", *Figures._fields, "message")
_SWEEP_COLUMNS = ("shape", "baseline_us", "over_baseline", "clock")
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # And their full-width forms.

_Value = str | float | None


def render_csv(file: Results) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    sweeps = [*file.sweeps, *file.sweep_failures]
    columns = (*_COLUMNS, *_SWEEP_COLUMNS) if sweeps else _COLUMNS
    rows: list[Sequence[_Value]] = []
    for device, cell, config, measured in file.results:
        rows.append((device, *cell, "tuned", config, *figures_of(measured), ""))
    for it in file.failures:
        status = f"failed: {it.kind}"
        rows.append((it.device, *it.cell, status, it.config, *Figures(), it.message))
    rows += [[fields.get(name) for name in columns] for fields in map(_sweep_fields, sweeps)]
    writer.writerow(columns)
    for row in rows:
        writer.writerow([*map(_field, row), *[None] * (len(columns) - len(row))])
    return text.getvalue()


def _sweep_fields(result: SweepResult) -> dict[str, _Value]:
    device, case, config, trial = result
    return {
        "device": device,
        "op": case.kernel,
        "shape": case.shape,
        "status": f"failed: {trial.status}" if trial and trial.failed else "tuned",
        "config": config,
        "message": trial.message if trial else None,
        "clock": trial.clock if trial else None,
        **sweep_figures_of(trial)._asdict(),
    }


def _field(value: _Value) -> _Value:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str) and (
        value.lstrip().startswith(_FORMULA_STARTS) or not value[:1].isprintable()
    ):
        return "'" + value  # A spreadsheet would run it as a formula.
    return value
