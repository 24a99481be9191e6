"""One value of the op-config file: a line of ours for each device, beside other programs'.

An entry with ranges of M has a second line, under a name that release 0.1.0 takes for another
program's. That release thus serves the limit's config, and may replace it: the ranges then lapse.
"""

import re
from collections.abc import Mapping

from paddle_tune.errors import excerpt
from paddle_tune.store import ranges

OUR_NAME = "paddle_tune/"
_OUR_FORMAT = OUR_NAME + "1"
_OUR_LINE = re.compile(rf"[ \t]*{_OUR_FORMAT}[ \t]+device=(\S+)[ \t]+(\S.*)")
_RANGES_NAME = "paddle_tune.ranges/"
_RANGES_FORMAT = _RANGES_NAME + "1"
_RANGES_LINE = re.compile(rf"[ \t]*{re.escape(_RANGES_FORMAT)}[ \t]+device=(\S+)[ \t]+(\S.*)")


def scan(value: str) -> tuple[list[tuple[str, str]], list[str]]:
    """Each device with its entry, and why each other line of ours cannot be read."""
    configs, with_ranges, problems = {}, [], []
    for line in value.removesuffix("\n").split("\n"):
        if match := _OUR_LINE.match(line):
            configs[match[1]] = match[2].rstrip()
        elif found := _ranges_in(line):
            with_ranges.append(found)
        elif is_ours(line):
            problems.append(_why_unreadable(line.strip()))
    for device, entry in with_ranges:
        if ranges.limit_config(configs.get(device, "")) == ranges.limit_config(entry):
            configs[device] = entry
    return list(configs.items()), problems


def is_ours(line: str) -> bool:
    return line.lstrip().startswith((OUR_NAME, _RANGES_NAME))


def other_lines(value: str | None) -> list[str]:
    """The lines of a value that are not entries of ours, each with its line end."""
    return [line for line in _lines(value) if not (_OUR_LINE.match(line) or _ranges_in(line))]


def foreign_text(value: str | None) -> str:
    """What other programs wrote in a value."""
    return "".join(line for line in _lines(value) if not is_ours(line))


def compose(others: list[str], configs: Mapping[str, str]) -> str:
    """A value from other programs' lines and our config for each device.

    Ours come last, because FastDeploy counts lines from a marker of its own.
    """
    ours = [line for device in sorted(configs) for line in _lines_for(device, configs[device])]
    return "".join(part.removesuffix("\n") + "\n" for part in others + ours if part)


def configs_in(value: str | None) -> dict[str, str]:
    """The config for each device in one value."""
    return dict(scan(value or "")[0])


def with_config(value: str | None, device: str, config: str) -> str:
    return compose(other_lines(value), configs_in(value) | {device: config})


def without_device(value: str | None, device: str) -> str:
    kept = {name: config for name, config in configs_in(value).items() if name != device}
    return compose(other_lines(value), kept)


def _lines_for(device: str, entry: str) -> list[str]:
    if not ranges.has_ranges(entry):
        return [f"{_OUR_FORMAT} device={device} {entry}"]
    return [
        f"{_OUR_FORMAT} device={device} {ranges.limit_config(entry)}",
        f"{_RANGES_FORMAT} device={device} {entry}",
    ]


def _ranges_in(line: str) -> tuple[str, str] | None:
    """The device and its entry."""
    match = _RANGES_LINE.match(line)
    return (match[1], match[2].rstrip()) if match and ranges.has_ranges(match[2]) else None


def _lines(value: str | None) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", value or "")


def _why_unreadable(line: str) -> str:
    version = line.split()[0]
    known, form = _OUR_FORMAT, "CONFIG"
    if version.startswith(_RANGES_NAME):
        known, form = _RANGES_FORMAT, "m<=M CONFIG; ...; CONFIG"
    if version != known:
        return f"this release reads {known}, not {excerpt(version)}; upgrade paddle_tune"
    return f"{excerpt(line)} is not of the form '{known} device=NAME {form}'"
