"""One value of the op-config file: a line of ours for each device, beside other programs'."""

import re
from collections.abc import Mapping

from paddle_tune.errors import excerpt

OUR_NAME = "paddle_tune/"
_OUR_FORMAT = OUR_NAME + "1"
_OUR_LINE = re.compile(rf"[ \t]*{_OUR_FORMAT}[ \t]+device=(\S+)[ \t]+(\S.*)")


def scan(value: str) -> tuple[list[tuple[str, str]], list[str]]:
    """Each device with its config, and why each other line of ours cannot be read."""
    configs, problems = {}, []
    for line in value.removesuffix("\n").split("\n"):
        if match := _OUR_LINE.match(line):
            configs[match[1]] = match[2].rstrip()
        elif is_ours(line):
            problems.append(_why_unreadable(line.strip()))
    return list(configs.items()), problems


def is_ours(line: str) -> bool:
    return line.lstrip().startswith(OUR_NAME)


def other_lines(value: str | None) -> list[str]:
    """The lines of a value that are not entries of ours, each with its line end."""
    return [line for line in _lines(value) if not _OUR_LINE.match(line)]


def foreign_text(value: str | None) -> str:
    """What other programs wrote in a value."""
    return "".join(line for line in _lines(value) if not is_ours(line))


def compose(others: list[str], configs: Mapping[str, str]) -> str:
    """A value from other programs' lines and our config for each device.

    Ours come last, because FastDeploy counts lines from a marker of its own.
    """
    ours = [f"{_OUR_FORMAT} device={device} {configs[device]}" for device in sorted(configs)]
    return "".join(part.removesuffix("\n") + "\n" for part in others + ours if part)


def configs_in(value: str | None) -> dict[str, str]:
    """The config for each device in one value."""
    return dict(scan(value or "")[0])


def with_config(value: str | None, device: str, config: str) -> str:
    return compose(other_lines(value), configs_in(value) | {device: config})


def _lines(value: str | None) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", value or "")


def _why_unreadable(line: str) -> str:
    version = line.split()[0]
    if version != _OUR_FORMAT:
        return f"this release reads {_OUR_FORMAT}, not {excerpt(version)}; upgrade paddle_tune"
    return f"{excerpt(line)} is not of the form '{_OUR_FORMAT} device=NAME CONFIG'"
