"""An outcome as lines of the measurement log."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from paddle_tune import _core
from paddle_tune.store import log
from paddle_tune.store.ranges import text_of
from paddle_tune.tuning import registry
from paddle_tune.tuning.job import Outcome

# Dense 16-bit flops of one multiprocessor in one clock, by compute capability. fp8 has twice that.
_FLOPS_PER_CLOCK = {80: 2048, 89: 1024, 90: 4096}


def records_of(outcome: Outcome) -> Iterator[log.Record]:
    found, machine = outcome.findings, outcome.machine
    common: dict[str, Any] = {
        "key": outcome.key,
        "device": machine.name,
        "driver": machine.driver,
        "kernel_version": machine.kernel_version,
    }
    stages = [("screen", 0, found.screen), ("final", 0, found.final)]
    stages += [("between", m, samples) for m, samples in found.between.items()]
    for stage, m, samples in stages:
        predictions = found.predicted_between.get(m, found.predictions)
        for config, times in samples.items():
            yield log.Timing(
                **common,
                config=config,
                us=brief(median(times)),
                runs=len(times),
                stage=stage,
                m=m,
                predicted_us=brief(predictions.get(config, 0)),
            )
    failures = found.faults | ({"": outcome.failure} if outcome.failure else {})
    for config, (kind, message) in failures.items():
        yield log.Failure(**common, config=config, kind=kind, message=message)
    if found.winner is not None:
        yield log.Winner(
            **common,
            config=found.winner,
            us=brief(found.us(found.winner)),
            untuned_config=found.heuristic,
            untuned_us=brief(found.us(found.heuristic)),
            flops=outcome.flops,
            bytes=outcome.bytes,
            peak_flops_per_second=_peak_flops(machine.info, outcome.key.op),
            peak_bytes_per_second=machine.info["memory_bytes_per_second"],
            ranges=text_of(found.ranges) if len(found.ranges) > 1 else "",
            bucket_speedup=brief(found.bucket_speedup),
        )


def facts_of(outcome: Outcome) -> dict[str, Any]:
    """For the log's line about the device."""
    measured = outcome.slowdown._asdict() if outcome.slowdown else {}
    return {**outcome.machine.info, **{f"{name}_slowdown": it for name, it in measured.items()}}


def _peak_flops(info: "_core.DeviceInfo", name: str) -> float:
    per_clock = _FLOPS_PER_CLOCK.get(info["compute_capability"], 0)
    if (op := registry.find(name)) and op.input_format == "fp8":
        per_clock *= 2
    return per_clock * info["tensor_rate"] * info["processors"] * info["clock_hz"]


def brief(us: float) -> float:
    return float(f"{us:.5g}")
