"""A worker's part: it searches one batch size, and checks every config that would be new."""

from collections.abc import Callable

from paddle_tune.store.ranges import ranges_of
from paddle_tune.tuning.arena import Arena
from paddle_tune.tuning.blocks.failures import IN_A_BLOCK, configs_of
from paddle_tune.tuning.blocks.plan import LARGEST_DECODE_M, Span
from paddle_tune.tuning.blocks.search import (
    Choice,
    Pair,
    rivals_of,
    search_block,
    unfusing_suffixes,
)
from paddle_tune.tuning.blocks.timer import BlockTimer
from paddle_tune.tuning.device_runner import DeviceRunner
from paddle_tune.tuning.job import BlockFindings, BlockTask, Job, Pick
from paddle_tune.tuning.search import Effort, Fault, final_calls

_SHARE_PAST_DECODE = 0.3  # Of the time. Launches matter less there, and there are many such sizes.
_ALONE_ROUNDS = 4


class BlockWorker:
    def __init__(
        self, job: Job, task: BlockTask, arena: Arena, starting: Callable[[str | None], None]
    ) -> None:
        self.faults = dict(job.faults)  # By the key's text, a space and the config.
        self._job, self._batch, self._arena, self._starting = job, task.batch, arena, starting
        self._spans = list(task.batch.spans.values())
        self._places = {shape: place for place, shape in enumerate(task.batch.spans)}
        self._entries = [task.entries[span.key] for span in self._spans]
        self._stored = tuple(
            ranges_of(entry, span.m, span.m)[0].config
            for entry, span in zip(self._entries, self._spans, strict=True)
        )
        self._workloads = [
            job.settings.describe(span.key._replace(m=span.m), job.settings.dtype)
            for span in self._spans
        ]
        self._heuristic = tuple(it.heuristic(arena.device) for it in self._workloads)
        self.flops = sum(it.flops for it in self._workloads)
        self.bytes = sum(it.bytes for it in self._workloads)

    def find(self, effort: Effort) -> BlockFindings:
        """Searches again whenever a check fails, without the config that failed."""
        is_decode = self._batch.tokens <= LARGEST_DECODE_M
        budget_us = effort.block_us * (1 if is_decode else _SHARE_PAST_DECODE)
        while True:
            if found := self._attempt(budget_us):
                return found

    def _attempt(self, budget_us: float) -> BlockFindings | None:
        job, batch, places = self._job, self._batch, self._places
        dtype = job.settings.dtype
        timer = BlockTimer(
            self._arena, batch, dtype, self.faults, self._starting, job.one_at_a_time
        )
        start = _sound(timer, self._stored, self._heuristic)
        untuned = _sound(timer, self._heuristic, self._stored)
        if job.one_at_a_time:
            timer.introduce(untuned, start)
        try:
            steps = timer.warm_up(start)
        except ValueError:
            timer.introduce(untuned, start)  # Ends as a crash does, if a stored config is why.
            raise
        rivals = {places[shape]: self._rivals(places[shape]) for step in steps for shape in step}
        pairs = [
            Pair(places[gate_up], places[down], unfusing_suffixes(batch.spans[gate_up].key, dtype))
            for gate_up, down in (step for step in steps if len(step) == 2)
        ]
        choice, us, untuned_us = search_block(timer, start, untuned, rivals, pairs, budget_us)

        if wrong := timer.disagreeing(choice, untuned):
            suspects = [places[shape] for step in wrong for shape in step]
            names = [timer.name(it, choice[it]) for it in suspects if choice[it] != untuned[it]]
            if not names:
                raise RuntimeError("the block gave two results with the same configs")
            self.faults.update(
                dict.fromkeys(names, Fault("wrong", f"{IN_A_BLOCK}its output differs"))
            )
            self._arena.forget_contents()
            return None
        picks = {}
        for place in rivals:
            if choice[place] != self._stored[place]:
                if not (pick := self._checked(self._spans[place], choice[place])):
                    return None
                picks[self._spans[place].key] = pick
        return BlockFindings(picks, us, untuned_us)

    def _rivals(self, place: int) -> list[str]:
        key, device = self._spans[place].key, self._arena.device
        in_bucket = configs_of(self._entries[place], key)
        known = [self._stored[place], self._heuristic[place], *in_bucket]
        return rivals_of(key, device, known, list(self._workloads[place].candidates(device)))

    def _checked(self, span: Span, config: str) -> Pick | None:
        job, prefix = self._job, f"{span.key.text} "
        runner = DeviceRunner(
            self._arena,
            job.settings.describe,
            span.key,
            job.settings.dtype,
            lambda it: self._starting(prefix + it),
            job.one_at_a_time,
        )
        alone = {}
        if runner.check(config, [span.first_m, span.m]) and span.m == span.key.m:
            sound = [it for it in {config, runner.heuristic} if prefix + it not in self.faults]
            calls = final_calls(min(runner.predictions.values()))
            alone = runner.time(sound, _ALONE_ROUNDS, calls)
        self.faults |= {prefix + it: fault for it, fault in runner.faults.items()}
        return None if config in runner.faults else Pick(config, alone)


def _sound(timer: BlockTimer, wanted: Choice, otherwise: Choice) -> Choice:
    choice = []
    for place, configs in enumerate(zip(wanted, otherwise, strict=True)):
        if not (allowed := [it for it in configs if timer.allows(place, it)]):
            raise ValueError(f"{timer.name(place, configs[0])} has failed")
        choice.append(allowed[0])
    return tuple(choice)
