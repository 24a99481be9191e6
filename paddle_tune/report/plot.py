"""A log-log plot of time against M, as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

Points = Sequence[tuple[int, float]]  # (M, microseconds), by M.

_WIDTH, _HEIGHT = 560, 330
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 538, 34, 286
_MOST_TICKS = 9


class _Axis(NamedTuple):
    low: float
    high: float
    start: int  # Where `low` is drawn.
    end: int

    def place(self, value: float) -> float:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)


def time_plot(series: Mapping[str, Points], title: str) -> str:
    """Later series are drawn on top. A series' name is also its CSS class."""
    series = {name: points for name, points in series.items() if points}
    ms, times = zip(*(point for points in series.values() for point in points), strict=True)
    x = _Axis(min(ms) / 1.15, max(ms) * 1.15, _LEFT, _RIGHT)
    time_ticks = _round_times(min(times), max(times))
    y = _Axis(time_ticks[0], time_ticks[-1], _BOTTOM, _TOP)

    parts = []
    for tick in _thinned(time_ticks):
        parts.append(f'<path class="grid" d="M{_LEFT} {y.place(tick)}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 7, y.place(tick) + 4, f"{tick:,.10g}", "end"))
    for tick in _m_ticks(ms):
        parts.append(f'<path class="grid" d="M{x.place(tick)} {_TOP}V{_BOTTOM}"/>')
        parts.append(_text(x.place(tick), _BOTTOM + 17, str(tick), "middle"))
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "M", "middle"))
    parts.append(_text(_LEFT - 7, 16, "time, µs", "end"))
    for position, (name, points) in enumerate(series.items()):
        legend_x = _RIGHT - 92 * (position + 1)
        parts.append(f'<g class="{name}"><path d="M{legend_x} 12h24"/>')
        parts.append(_text(legend_x + 30, 16, name, "start"))
        parts.append(_curve(name, points, x, y) + "</g>")
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="Time against M for {escape(title)}">{"".join(parts)}</svg>'
    )


def _curve(name: str, points: Points, x: _Axis, y: _Axis) -> str:
    line = " ".join(f"{x.place(m)},{y.place(us)}" for m, us in points)
    dots = "".join(
        f'<circle cx="{x.place(m)}" cy="{y.place(us)}" r="2.4">'
        f"<title>{name}, M = {m}: {us:,.2f} µs</title></circle>"
        for m, us in points
    )
    return f'<polyline points="{line}"/>{dots}'


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{words}</text>'


def _round_times(shortest: float, longest: float) -> list[float]:
    """1, 2, 5, 10, ... from just below the shortest time to just above the longest."""
    decades = range(math.floor(math.log10(shortest)) - 1, math.ceil(math.log10(longest)) + 2)
    ticks = [digit * 10.0**decade for decade in decades for digit in (1, 2, 5)]
    first = max(tick for tick in ticks if tick < shortest)
    last = min(tick for tick in ticks if tick > longest)
    return [tick for tick in ticks if first <= tick <= last]


def _thinned(ticks: list[float]) -> list[float]:
    if len(ticks) <= _MOST_TICKS:
        return ticks
    return [tick for tick in ticks if f"{tick:e}".startswith("1")]


def _m_ticks(ms: Sequence[int]) -> list[int]:
    powers = [2**power for power in range(34) if min(ms) <= 2**power <= max(ms)]
    if len(powers) < 2:
        return sorted({min(ms), max(ms)})
    return powers[:: math.ceil(len(powers) / _MOST_TICKS)]
