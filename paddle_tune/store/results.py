"""An op-config file's entries, joined with what its log says of them."""

from typing import NamedTuple

from paddle_tune.store import config_file, log
from paddle_tune.store.cell import Cell
from paddle_tune.store.files import StrPath


class Result(NamedTuple):
    device: str
    cell: Cell
    config: str
    measured: log.Winner | None  # The latest measurement of this very config.


class Results(NamedTuple):
    contents: config_file.Contents
    results: list[Result]  # By device, shape and M.
    failures: list[log.Failure]  # The latest of each candidate, in the same order.
    log: log.Reader


def read_results(path: StrPath, log_path: StrPath | None = None) -> Results:
    """The log beside the file may be absent; one that is named may not."""
    contents = config_file.read(path)
    reader = log.Reader(log_path or log.path_for(path), missing_ok=log_path is None)
    winners: dict[tuple[str, Cell, str], log.Winner] = {}
    failures: dict[tuple[str, Cell, str], log.Failure] = {}
    for record in reader:
        identity = (record.device, record.cell, record.config)
        if isinstance(record, log.Failure):
            failures[identity] = record
        elif isinstance(record, log.Winner):
            winners[identity] = record
            failures.pop((record.device, record.cell, ""), None)  # The cell has since been tuned.
    results = [
        Result(device, cell, config, winners.get((device, cell, config)))
        for cell, device, config in contents.entries()
    ]
    return Results(
        contents, sorted(results, key=_order), sorted(failures.values(), key=_order), reader
    )


def _order(item: Result | log.Failure) -> tuple[object, ...]:
    return item.device, item.cell.by_shape
