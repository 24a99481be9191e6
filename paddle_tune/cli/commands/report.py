"""Show a tune's results as one HTML page, or as CSV.

For each shape: time against M for tuned, untuned and the roofline; the winners; the failures.
"""

import argparse
import os

from paddle_tune.errors import InputError
from paddle_tune.printing import counted, notice, notice_some, printable
from paddle_tune.report.page import render_page
from paddle_tune.report.spreadsheet import render_csv
from paddle_tune.store import files, log
from paddle_tune.store.results import Results, read_results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an op-config file")
    parser.add_argument("--output", metavar="PAGE.html", help="the page; CSV if it ends in .csv")
    parser.add_argument("--csv", metavar="TABLE.csv", help="write CSV as well, or alone")
    parser.add_argument("--log", metavar="LOG", help="the timings (default: FILE.log.jsonl)")


def run(args: argparse.Namespace) -> int:
    outputs = [path for path in (args.output, args.csv) if path is not None]
    if not outputs:
        raise InputError("name the report: --output PAGE.html, --csv TABLE.csv or both")
    if len(set(map(os.path.realpath, outputs))) < len(outputs):
        raise InputError(f"--output and --csv both name {args.csv}; give two files")
    for path in outputs:
        files.check_replaceable(path, inputs=[args.file, args.log or log.path_for(args.file)])
    file = read_results(args.file, args.log)
    notes = _notes(file)
    notice_some(notes)
    for path in outputs:
        if path == args.csv or path.lower().endswith(".csv"):
            text = render_csv(file)
        else:
            text = render_page(file, printable(os.path.basename(args.file)), notes)
        files.replace_file(path, text.encode(errors="backslashreplace"))
        notice(f"wrote {path}")
    return 0


def _notes(file: Results) -> list[str]:
    """What the report lacks, and why."""
    notes = []
    log_name = os.path.basename(file.log.path)
    if not file.results and not file.sweeps:
        notes.append("The file has no entry of paddle_tune's.")
    if untimed := sum(result.measured is None for result in file.results):
        entries = counted(untimed, "entry", "entries")
        notes.append(f"No time is shown for {entries} that the log, {log_name}, does not cover.")
    if file.log.skipped_lines:
        notes.append(f"Skipped {counted(file.log.skipped_lines, 'unreadable line')} of {log_name}.")
    if unreadable := file.contents.unreadable:
        notes.append(f"Skipped {counted(len(unreadable), 'line')}, such as {unreadable[0]}.")
    return notes
