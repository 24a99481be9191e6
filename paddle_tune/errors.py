"""The error that stands for a user's mistake rather than ours."""


class InputError(ValueError):
    """A bad argument or file. A command prints its one line and exits with status 2."""


def excerpt(value: object, limit: int = 60) -> str:
    """A value from a file or a flag, quoted and cut to fit in a one-line message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."
