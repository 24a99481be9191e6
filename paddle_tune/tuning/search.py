"""Finds a key's fastest config: probe, screen, time the finalists interleaved, check the winner.

The search knows neither ops nor devices. It spends by time rather than by count, and estimates
that time from the probe, so the same timings always lead to the same steps.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median, pstdev
from typing import NamedTuple, Protocol, TypeVar

from paddle_tune.store.ranges import Range, text_of

Samples = dict[str, list[float]]  # For each config, its microseconds a call in each round.
_Timed = TypeVar("_Timed")

MOST_CALLS = 48  # In one recording.
LONG_CALL_US = 200.0  # From here on, the gap before a recording no longer matters.
SHORTEST_US = 1e-3  # A clock too coarse for a call must not make it free.
NOISE = 1.01  # The heuristic's pick stays unless it is beaten by more than this.
RECORDING_US = 150.0  # About what the host needs to record a few calls.
REPLAY_US = 60.0  # About what emptying the cache adds to a replay.

_SCREEN_CUT, _FINAL_CUT = 1.2, 1.04  # How far behind the best a config may be, and go on.
_FINAL_RECORDING_US = 300.0
_UNSEEN_BIAS = 0.9  # Hope for a config that no earlier bucket has tried.
_FIRST_BUCKET_FACTOR = 3  # What the first bucket of a shape learns serves all the others.
# Timings that scatter more around their predictions show that the shortlist cannot be trusted.
_TRUSTED_SCATTER = 0.05
_LUCK = 4.0  # In deviations: how much better than predicted a config may then be.

CRASHES = "fault", "hang"  # The kinds of Fault that cost a worker its process.


class Fault(NamedTuple):
    kind: str  # As in the log: "wrong", "fault", "hang", "memory" or "error".
    message: str


class Runner(Protocol):
    """Measures one key."""

    predictions: dict[str, float]  # The candidates with their predicted microseconds.
    heuristic: str
    faults: dict[str, Fault]  # Grows as configs fail.

    def time(self, configs: Sequence[str], rounds: int, calls: int) -> Samples:
        """Times recordings of `calls` calls, interleaved. Leaves out configs that fail."""

    def check(self, config: str) -> bool:
        """Whether the config's output is right."""


@dataclass(frozen=True)
class Effort:
    screen_us: float  # The time for the screen, which decides how many candidates it sees.
    screen_rounds: int
    screen_recording_us: float  # The length of a recording; a longer one has less bias.
    final_us: float  # The time for each half of the final.
    least_final_rounds: int  # In each half; 0 for no final.
    checks_output: bool = True
    between_us: float = 0  # The time for the M between the bucket limits, for each doubling of M.
    contenders: int = 10  # The most that are timed at one such M.
    widens_screen: bool = False  # Past its time, if the timings belie the predictions.
    is_brief_on_cpu: bool = True
    block_us: float = 0  # For a model's block at each batch size. With 0 it takes the least.

    def on_cpu(self) -> "Effort":
        """A CPU's times have no steps, and scatter too much to judge the predictions by."""
        brief = replace(self, between_us=0, widens_screen=False, block_us=0)
        return brief if self.is_brief_on_cpu else self


FAST = Effort(14_000, 1, 25, 4_000, 2, between_us=90_000, widens_screen=True, block_us=500_000)
EXHAUSTIVE = Effort(math.inf, 3, 200, 20_000, 5, between_us=1_000_000, contenders=32, block_us=5e6)
SURVEY = Effort(math.inf, 2, 150, 0, 0, checks_output=False)


@dataclass(frozen=True)
class Hints:
    """What the earlier buckets of a shape have shown."""

    leaders: tuple[str, ...] = ()  # The best of the last bucket.
    bias: Mapping[str, float] = field(default_factory=dict)  # Measured over predicted time.
    scatter: float = 0.0  # Of the last bucket's timings around their corrected predictions.

    def corrected(self, predictions: Mapping[str, float]) -> dict[str, float]:
        return {config: us * self.bias.get(config, 1.0) for config, us in predictions.items()}


@dataclass
class Findings:
    heuristic: str = ""
    predictions: dict[str, float] = field(default_factory=dict)
    screen: Samples = field(default_factory=dict)
    final: Samples = field(default_factory=dict)
    faults: dict[str, Fault] = field(default_factory=dict)
    winner: str | None = None  # At the bucket limit.
    between: dict[int, Samples] = field(default_factory=dict)  # By M.
    predicted_between: dict[int, dict[str, float]] = field(default_factory=dict)
    ranges: list[Range] = field(default_factory=list)
    bucket_speedup: float = 0.0

    @property
    def entry(self) -> str | None:
        """What to save."""
        return text_of(self.ranges) if self.ranges else self.winner

    def us(self, config: str) -> float:
        """The best estimate of a config's time, or 0 if there is none."""
        return median(self.final.get(config) or self.screen.get(config) or [0.0])

    def hints(self, earlier: Hints) -> Hints:
        ratios = {
            config: median(times) / self.predictions[config]
            for config, times in self.screen.items()
            if self.predictions.get(config)
        }
        if not ratios:
            return earlier
        # A bucket's ratios share a factor of their own. Configs seen before reveal it.
        shared = [ratios[config] / earlier.bias[config] for config in ratios.keys() & earlier.bias]
        factor = median(shared or ratios.values())
        bias = {**earlier.bias, **{config: ratio / factor for config, ratio in ratios.items()}}
        leaders = tuple(_ranked(self.final or self.screen)[:3])
        return Hints(leaders, bias, scatter(self.screen, earlier.corrected(self.predictions)))


def search(runner: Runner, effort: Effort, hints: Hints) -> Findings:
    found = Findings(runner.heuristic, dict(runner.predictions), faults=runner.faults)
    waiting = _most_promising_first(runner, hints)
    while found.winner is None and (waiting := _sound(runner, waiting)):
        found.screen |= _screen(runner, waiting, effort, hints)
        found.winner = _choose(runner, found, effort)
        waiting = [config for config in waiting if config not in found.screen]
    return found


def _most_promising_first(runner: Runner, hints: Hints) -> list[str]:
    predicted = runner.predictions
    by_model = sorted(predicted, key=predicted.__getitem__)
    corrected = sorted(
        predicted, key=lambda config: predicted[config] * hints.bias.get(config, _UNSEEN_BIAS)
    )
    leaders = [config for config in hints.leaders if config in predicted]
    return list(dict.fromkeys([runner.heuristic, *leaders, *by_model[:2], *corrected]))


def _screen(runner: Runner, configs: list[str], effort: Effort, hints: Hints) -> Samples:
    probe = runner.time(configs[:1], rounds=1, calls=1)
    if not probe:
        return {}
    us = _best(probe)
    calls = _calls(us, effort.screen_recording_us, least=3)
    budget = effort.screen_us * (1 if hints.bias else _FIRST_BUCKET_FACTOR)
    affordable = budget / max(RECORDING_US, REPLAY_US + calls * us)
    count = int(min(max(affordable, 9), len(configs)))
    others = configs[count:] if effort.widens_screen else []
    # The leaders are often alike, and so err alike. Two from further down show more.
    batch = configs[:count] + others[len(others) // 3 :: len(others) // 3 + 1][:2]
    samples: Samples = {}
    while batch:
        samples |= runner.time(batch, effort.screen_rounds, calls)
        others = [config for config in others if config not in batch]
        batch = _may_yet_win(runner, samples, others, hints)[:count]
    return samples


def _may_yet_win(runner: Runner, samples: Samples, others: list[str], hints: Hints) -> list[str]:
    """None of the others, unless the timings so far belie the predictions."""
    predicted = hints.corrected(runner.predictions)
    error = max(scatter(samples, predicted), hints.scatter)
    if not (others and samples) or error <= _TRUSTED_SCATTER:
        return []
    level = median(median(times) / predicted[config] for config, times in samples.items())
    limit = _best(samples) * math.exp(_LUCK * error) / level
    return [config for config in others if predicted[config] < limit]


def scatter(samples: Samples, predictions: Mapping[str, float]) -> float:
    """The deviation of measured over predicted time, as a logarithm."""
    errors = [
        math.log(median(times) / predictions[config])
        for config, times in samples.items()
        if predictions.get(config)
    ]
    return pstdev(errors) if errors else 0.0


def _choose(runner: Runner, found: Findings, effort: Effort) -> str | None:
    """A wrong config may have pushed right ones out of the final, so that is then run again."""
    while screened := {config: found.screen[config] for config in _sound(runner, found.screen)}:
        if effort.least_final_rounds and len(screened) > 1:
            pick = _final(runner, screened, effort, found.final)
        else:
            pick = _ranked(screened)[0]
        if pick is not None and (not effort.checks_output or runner.check(pick)):
            return pick
    return None


def _final(runner: Runner, screened: Samples, effort: Effort, samples: Samples) -> str | None:
    """Leaves its timings in `samples`."""
    us = _best(screened)
    calls = final_calls(us)
    affordable = effort.final_us / (REPLAY_US + calls * us)  # Replays in each half.

    def run(configs: list[str]) -> Samples:
        configs = _sound(runner, dict.fromkeys([*configs, runner.heuristic]))
        rounds = max(effort.least_final_rounds, min(int(affordable / max(len(configs), 1)), 8))
        timed = runner.time(configs, rounds, calls)
        for config, times in timed.items():
            samples.setdefault(config, []).extend(times)
        return {config: samples[config] for config in timed}

    samples.clear()
    places = min(max(int(affordable / 2), 5), 8)
    standing = run(_within(screened, _SCREEN_CUT)[:places])
    if standing:
        standing = run(_within(standing, _FINAL_CUT)[: places // 2 + 1])
    if not standing:
        return None
    challenger = _ranked(standing)[0]
    if runner.heuristic not in standing:
        return challenger
    gains = gains_of(standing, runner.heuristic, challenger)
    if median(gains) > NOISE and min(gains) <= 1:  # Ahead, but not in every round: look again.
        standing = run([challenger])
        if not {challenger, runner.heuristic} <= standing.keys():
            return None
        gains = gains_of(standing, runner.heuristic, challenger)
    return challenger if is_clearly_ahead(gains, NOISE) else runner.heuristic


def is_clearly_ahead(gains: Sequence[float], margin: float) -> bool:
    """By more than the margin, and in three rounds of four."""
    return median(gains) > margin and gains[len(gains) // 4] > 1


def gains_of(
    samples: Mapping[_Timed, list[float]], holder: _Timed, challenger: _Timed
) -> list[float]:
    """Ratios within each round, which cancel a drifting clock; smallest first."""
    return sorted(old / new for old, new in zip(samples[holder], samples[challenger], strict=True))


def back_and_forth(configs: Sequence[_Timed], rounds: int) -> list[Sequence[_Timed]]:
    """The order of each round, so that a sagging clock favours nobody."""
    return [configs[::-1] if index % 2 else configs for index in range(rounds)]


def final_calls(us: float) -> int:
    """The calls in a recording that is long enough for its own launch not to matter."""
    return _calls(us, _FINAL_RECORDING_US, least=8)


def _calls(us: float, recording_us: float, least: int) -> int:
    if us >= LONG_CALL_US:
        return 1
    return min(max(round(recording_us / us), least), MOST_CALLS)


def _sound(runner: Runner, configs: Iterable[str]) -> list[str]:
    return [config for config in configs if config not in runner.faults]


def _ranked(samples: Samples) -> list[str]:
    return sorted(samples, key=lambda config: median(samples[config]))


def _best(samples: Samples) -> float:
    return min(map(median, samples.values()))


def _within(samples: Samples, factor: float) -> list[str]:
    limit = factor * _best(samples)
    return [config for config in _ranked(samples) if median(samples[config]) <= limit]
