"""The process that measures. A kernel may crash or hang it; the tuner then starts another."""

import os
import threading
import time
from multiprocessing.connection import Connection

from paddle_tune import _core
from paddle_tune.store.ranges import ends_by_config, ranges_of
from paddle_tune.tuning import rates, registry
from paddle_tune.tuning.arena import Arena
from paddle_tune.tuning.between import search_bucket
from paddle_tune.tuning.blocks.worker import BlockWorker
from paddle_tune.tuning.device_runner import DeviceRunner
from paddle_tune.tuning.job import Heartbeat, Job, Machine, Outcome
from paddle_tune.tuning.search import Effort, Fault, Findings

_HEARTBEAT_SECONDS = 0.1
# The slowest that a sound round of candidates gets through a key's flops.
_CPU_FLOPS_PER_SECOND, _GPU_FLOPS_PER_SECOND = 1e9, 1e11


def main(descriptor: int, device: int, parent: int) -> None:
    """Sends its GPU's bus address, then answers each Job with an Outcome, or dies with a Fault."""
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    tuner = Connection(descriptor)
    try:
        try:
            arena, machine = Arena(device), Machine.here(device)
            tuner.send(arena.bench.bus_id)
            slowdown = None
            while True:
                if (job := tuner.recv()) is None:
                    arena.release()
                else:
                    slowdown = slowdown or _measure_rates(job, arena)
                    tuner.send(
                        _run(job, arena, Outcome(job.key, machine, slowdown=slowdown), tuner)
                    )
        except Exception as error:
            tuner.send(Fault("fault", str(error) or type(error).__name__))
    finally:
        os._exit(1)  # Tearing down a failed device could block.


def _follow(parent: int) -> None:
    """Frees the device when the tuner is killed, even in the middle of a hung kernel."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _measure_rates(job: Job, arena: Arena) -> rates.Slowdown | None:
    """Not in the attempt after a crash, which must be able to blame one of the job's configs."""
    if arena.device == _core.CPU or job.only_check is not None or job.block or job.one_at_a_time:
        return None
    return rates.measure(lambda key: DeviceRunner(arena, registry.describe, key, "bfloat16"))


def _run(job: Job, arena: Arena, outcome: Outcome, tuner: Connection) -> Outcome:
    speed = _CPU_FLOPS_PER_SECOND if arena.device == _core.CPU else _GPU_FLOPS_PER_SECOND
    last_beat = 0.0

    def starting(config: str | None) -> None:
        nonlocal last_beat
        if job.one_at_a_time or time.monotonic() - last_beat > _HEARTBEAT_SECONDS:
            last_beat = time.monotonic()
            seconds = job.settings.timeout + (outcome.flops + outcome.bytes) / speed
            tuner.send(Heartbeat(seconds, config if job.one_at_a_time else None))

    try:
        if job.block:
            worker = BlockWorker(job, job.block, arena, starting)
            outcome.flops, outcome.bytes = worker.flops, worker.bytes
            outcome.findings.faults = worker.faults
            outcome.block = worker.find(_effort(job, outcome.machine))
            return outcome
        runner = DeviceRunner(
            arena,
            job.settings.describe,
            job.key,
            job.settings.dtype,
            starting,
            job.one_at_a_time,
            outcome.slowdown,
        )
        runner.faults.update(job.faults)
        outcome.flops, outcome.bytes = runner.workload.flops, runner.workload.bytes
        starting(None)
        outcome.findings = _find(job, runner, outcome.machine)
    except MemoryError as error:
        outcome.failure = Fault("memory", str(error))
    except ValueError as error:  # The device cannot run this op or shape.
        outcome.failure = Fault("error", str(error))
    else:
        if outcome.findings.winner is None:
            kind, message = next(iter(runner.faults.values()))
            prefix = "" if job.only_check else "every config failed, the first because "
            outcome.failure = Fault(kind, prefix + message)
    return outcome


def _effort(job: Job, machine: Machine) -> Effort:
    return job.settings.effort.on_cpu() if machine.is_cpu else job.settings.effort


def _find(job: Job, runner: DeviceRunner, machine: Machine) -> Findings:
    if job.only_check is None:
        return search_bucket(runner, _effort(job, machine), job.hints)
    ends = ends_by_config(ranges_of(job.only_check, runner.first_m, job.key.m))
    right = all(it not in runner.faults and runner.check(it, ms) for it, ms in ends.items())
    return Findings(faults=runner.faults, winner=job.only_check if right else None)
