"""What a tune prints: the plan, the table of winners and the summary."""

from collections.abc import Callable, Sequence
from itertools import groupby

from paddle_tune._core import LADDER
from paddle_tune.printing import counted, notice, notice_some, print_table
from paddle_tune.store import log, ranges
from paddle_tune.store.files import StrPath
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning.session import Summary


def print_plan(keys: Sequence[TuningKey], left: Sequence[TuningKey], blocks: int) -> None:
    rows, to_tune = [], set(left)
    ordered = sorted(keys, key=lambda key: key.by_shape)
    for shape, group in groupby(ordered, key=lambda key: (key.op, key.n, key.k)):
        own = list(group)
        ms = [key.m for key in own]
        is_range = len(ms) > 3 and ms == [m for m in LADDER if ms[0] <= m <= ms[-1]]
        text = f"{ms[0]} to {ms[-1]}" if is_range else ", ".join(map(str, ms))
        rows.append([*shape, text, len(own), len(to_tune.intersection(own))])
    print_table(["op", "N", "K", "M", "keys", "to tune"], rows)
    in_blocks = f" and a whole block at {counted(blocks, 'batch size')}" if blocks else ""
    notice(f"would tune {counted(len(left), 'key')}{in_blocks}; nothing was written")


def note_cpu_ladder(keys: Sequence[TuningKey]) -> None:
    if keys:
        last = max(key.m for key in keys)
        notice(f"on the CPU the ladder stops at M={last} or sooner; --m-max goes further")


def conclude(summary: Summary, output: StrPath) -> bool:
    """Prints the table and the summary, and tells whether the tune succeeded."""
    if summary.results:
        _print_results(summary.results)
    return summarize(summary, output)


def summarize(summary: Summary, output: StrPath) -> bool:
    parts = [f"tuned {counted(len(summary.results), 'key')} into {output}"]
    if summary.blocks:
        parts.append(f"tuned a whole block at {counted(summary.blocks, 'batch size')}")
    if summary.already_tuned:
        parts.append(f"{summary.already_tuned} already tuned (--force tunes them again)")
    if summary.unfinished:
        parts.append(f"{summary.unfinished} left when the budget ran out (a rerun goes on)")
    if left := summary.unfinished_blocks + summary.failed_blocks:
        parts.append(f"the block is left at {counted(left, 'batch size')} (a rerun goes on)")
    if summary.failed:
        parts.append(f"skipped {counted(len(summary.failed), 'key')}")
    if summary.failed_configs:
        parts.append(f"skipped {counted(summary.failed_configs, 'failing config')}")
    if summary.failed or summary.failed_configs:
        parts.append(f"the reasons are in {log.path_for(output)}")
    notice("; ".join(parts))
    if summary.crashes:
        note_crashes(summary, output)
        return False
    # A key too big for this device could not be served on it either.
    only_too_big = all(fault.kind == "memory" for _, fault in summary.failed)
    has_entries = summary.results or summary.already_tuned
    return not summary.failed or (only_too_big and bool(has_entries))


def note_crashes(summary: Summary, output: StrPath) -> None:
    notice_some([f"problem: {it}" for it in summary.crashes])
    notice(
        f"a server may crash in the same way, so do not serve with {output}. Tune again to try "
        f"other configs; if that fails too, report it with {log.path_for(output)}"
    )


def _print_results(results: Sequence[log.Winner]) -> None:
    columns: dict[str, Callable[[log.Winner], object]] = {
        "device": lambda winner: winner.device,
        "op": lambda winner: winner.key.op,
        "N": lambda winner: winner.key.n,
        "K": lambda winner: winner.key.k,
        "M": lambda winner: winner.key.m,
        "config": lambda winner: winner.config,
        "us": lambda winner: f"{winner.us:.1f}",
        "TFLOPS": lambda winner: _figure(winner.flops / winner.us / 1e6),
        "GB/s": lambda winner: _figure(winner.bytes / winner.us / 1e3),
        "speed-up": lambda winner: (
            f"{winner.untuned_us / winner.us:.2f}x" if winner.untuned_us else "-"
        ),
    }
    if any(winner.bucket_speedup for winner in results):
        columns["across bucket"] = lambda winner: (
            f"{winner.bucket_speedup:.2f}x" if winner.bucket_speedup else "-"
        )
        columns["ranges"] = lambda winner: len(ranges.split(winner.entry)[0]) + 1
    if len({winner.device for winner in results}) == 1:
        del columns["device"]
    ordered = sorted(results, key=lambda winner: (winner.device, winner.key.by_shape))
    print_table(list(columns), [[show(row) for show in columns.values()] for row in ordered])


def _figure(value: float) -> str:
    """About three digits, for a CPU's rates and a GPU's alike."""
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.3f}"
