"""Chooses a block's configs one GEMM at a time, by the time of the whole block.

Alone, a GEMM follows itself, and so starts early and prefetches its weights. In a model it follows
a norm or another GEMM, and its spare shared memory decides how early the next one starts.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from statistics import median
from typing import NamedTuple, Protocol

from paddle_tune import _core
from paddle_tune.store.tuning_key import TuningKey
from paddle_tune.tuning.search import gains_of, is_clearly_ahead
from paddle_tune.tuning.workloads.gemm import GemmOp
from paddle_tune.tuning.workloads.protocol import Device

Choice = tuple[str, ...]  # A config for each of the block's GEMMs.
Times = dict[Choice, list[float]]  # A block's microseconds in each round.

_MARGIN = 1.002  # A GEMM is about a fifth of a block, so this is the 1% that it needs alone.
_RECORDING_US = 800.0  # About what the host needs to record a few blocks.
_SCREEN_ROUNDS, _FINALISTS = 2, 3
_FEWEST_RIVALS, _FEWEST_ROUNDS, _MOST_ROUNDS = 5, 4, 12
_ROOM_FIELDS = "resident", "spare"  # They decide how much room is left for the next kernel.


class Timer(Protocol):
    replay_us: float  # About what one timing takes.

    def time(self, choices: Sequence[Choice], rounds: int, afresh: bool = False) -> Times:
        """Interleaved, leaving out those that fail. `afresh` records them again."""

    def allows(self, place: int, config: str) -> bool:
        """Whether the GEMM at this place can run the config, and it has not failed there."""


class Pair(NamedTuple):
    """The places of the two GEMMs of an `mlp` or a `moe`."""

    gate_up: int
    down: int
    suffixes: Sequence[str]  # From `unfusing_suffixes`.


class Result(NamedTuple):
    choice: Choice
    us: float
    untuned_us: float


def search_block(
    timer: Timer,
    start: Choice,
    untuned: Choice,
    rivals: Mapping[int, Sequence[str]],
    pairs: Sequence[Pair],
    budget_us: float,
) -> Result:
    """`rivals` is by place, likeliest first."""
    turns = len(rivals) + len(pairs) + 2
    half = budget_us / turns / 2
    count = int(max(half / (_RECORDING_US + _SCREEN_ROUNDS * timer.replay_us), _FEWEST_RIVALS))
    rounds = int(min(max(half / (_FINALISTS + 1) / timer.replay_us, _FEWEST_ROUNDS), _MOST_ROUNDS))

    def challenge(holder: Choice, place: int, configs: Sequence[str]) -> tuple[Choice, list[str]]:
        """The new holder, and the configs that reached the final."""
        allowed = (it for it in configs if it != holder[place] and timer.allows(place, it))
        trials = [(*holder[:place], it, *holder[place + 1 :]) for it in dict.fromkeys(allowed)]
        trials = trials[:count]
        if len(trials) > _FINALISTS:
            trials = _ranked(timer.time(trials, _SCREEN_ROUNDS))[:_FINALISTS]
        if not trials:
            return holder, []
        times = timer.time([holder, *trials], rounds)
        return _winner(times, holder, _ranked(times)[:1]), [it[place] for it in (holder, *trials)]

    holder = _winner(timer.time([start, untuned], rounds), start, [untuned])
    finalists: dict[int, list[str]] = {}
    for place, configs in rivals.items():
        holder, finalists[place] = challenge(holder, place, configs)
    for gate_up, down, suffixes in (it for it in pairs if it.gate_up in rivals):
        if holder[down] != start[down]:  # gate_up was chosen beside another down.
            holder, _ = challenge(holder, gate_up, finalists[gate_up])
        for suffix in suffixes:
            # The winner alone is the likeliest to win without the fusion.
            bases = dict.fromkeys([holder[gate_up], start[gate_up]])
            holder, _ = challenge(holder, gate_up, [f"{it} {suffix}" for it in bases])

    # The timings that picked the holder flatter it, so new ones decide.
    times = timer.time([untuned, start, holder], 2 * rounds, afresh=True)
    choice = _winner(times, untuned, [_winner(times, start, [holder])])
    return Result(choice, median(times[choice]), median(times[untuned]))


def unfusing_suffixes(gate_up: TuningKey, dtype: str) -> list[str]:
    """Fields of its config that each switch off a fusion that it can have.

    One that changes nothing would only be picked by noise.
    """
    op = GemmOp.of(gate_up)
    can_gather = op.layout != "dense"
    can_activate = op.packing == "fp8_block" or (op.input_format != "fp8" and dtype != "float16")
    return ["scatters=1"] * can_gather + ["activates_apart=1"] * can_activate


def rivals_of(
    key: TuningKey, device: Device, known: Sequence[str], ranked: Sequence[str]
) -> list[str]:
    """The known configs, the first with each amount of room to spare, and then the ranked ones.

    Timing a GEMM alone cannot rank those amounts, so the candidates may lack some.
    """
    words = [word for config in ranked for word in config.split()]
    settings = [
        dict.fromkeys(["", *(it for it in words if it.startswith(f"{field}="))])
        for field in _ROOM_FIELDS
    ]
    tile = [it for it in known[0].split() if it.partition("=")[0] not in _ROOM_FIELDS]
    roomy = [" ".join([*tile, *filter(None, each)]) for each in product(*settings)]
    spellings = {_fields(it): it for it in (*roomy, *ranked, *known)}
    ordered = dict.fromkeys(spellings[_fields(it)] for it in (*known, *roomy, *ranked))
    return [it for it in ordered if not _core.why_unusable(*key, device, it)]


def _fields(config: str) -> frozenset[str]:
    return frozenset(config.split())


def _winner(times: Times, holder: Choice, challengers: Sequence[Choice]) -> Choice:
    if holder not in times:
        raise RuntimeError("the block failed with configs that had passed alone")
    for challenger in challengers:
        if challenger in times and is_clearly_ahead(gains_of(times, holder, challenger), _MARGIN):
            return challenger
    return holder


def _ranked(times: Times) -> list[Choice]:
    return sorted(times, key=lambda choice: median(times[choice]))
