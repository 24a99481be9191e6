"""The report as CSV: a row for each entry, then one for each failure."""

import csv
import io

from paddle_tune.report.figures import Figures, figures_of
from paddle_tune.store.results import Results

_COLUMNS = ("device", "op", "m", "n", "k", "status", "config", *Figures._fields, "message")
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # And their full-width forms.


def render_csv(file: Results) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    for device, cell, config, measured in file.results:
        writer.writerow(map(_field, (device, *cell, "tuned", config, *figures_of(measured), "")))
    for it in file.failures:
        status = f"failed: {it.kind}"
        row = (it.device, *it.cell, status, it.config, *Figures(), it.message)
        writer.writerow(map(_field, row))
    return text.getvalue()


def _field(value: str | float | None) -> str | float | None:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str) and (
        value.lstrip().startswith(_FORMULA_STARTS) or not value[:1].isprintable()
    ):
        return "'" + value  # A spreadsheet would run it as a formula.
    return value
