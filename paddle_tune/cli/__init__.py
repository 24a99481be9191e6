"""The command line: finds the command, runs it, and turns errors into one line and a status."""

import argparse
import ast
import difflib
import importlib
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from paddle_tune.cli import commands
from paddle_tune.cli.arguments import Parser
from paddle_tune.errors import InputError, excerpt
from paddle_tune.printing import notice
from paddle_tune.store import signals

PROGRAM = "paddle-tune"
DONE, FAILED, BAD_INPUT = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    return guarded(lambda: _dispatch(words))


def guarded(work: Callable[[], int]) -> int:
    """Runs `work` for its exit status. Only a bug of ours shows a traceback."""
    _fill_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names from files, in any locale.
    with signals.as_interrupts():
        return _status_of(work)


def _fill_closed_streams() -> None:
    """Otherwise printing fails, and the next file to be opened takes the stream's number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name, number in ("stdout", 1), ("stderr", 2):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(number, "w", errors="backslashreplace", closefd=False))


def _status_of(work: Callable[[], int]) -> int:
    try:
        status = work()
        sys.stdout.flush()
        return status
    except InputError as error:
        return _stop(BAD_INPUT, f"error: {error}")
    except KeyboardInterrupt as stop:
        number = stop.number if isinstance(stop, signals.Terminated) else signal.SIGINT
        return _stop(128 + number, "interrupted; what was saved is kept")
    except BrokenPipeError:  # As in `| head`: the reader has what it wanted.
        _flush_or_drop_streams()
        return 128 + signal.SIGPIPE
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _stop(FAILED, f"error: {place}{error.strerror or error}")
    except MemoryError:
        return _stop(FAILED, "error: out of memory")
    except (ImportError, RuntimeError) as error:  # A missing part, or a device that failed.
        return _stop(FAILED, f"error: {error}")


def _stop(status: int, message: str) -> int:
    _flush_or_drop_streams()
    with suppress(OSError):  # After SIGHUP there is no terminal.
        notice(f"{PROGRAM}: {message}")
    _flush_or_drop_streams()
    return status


def _flush_or_drop_streams() -> None:
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:  # Python would try again at exit, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _dispatch(words: list[str]) -> int:
    names = [module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__)]
    if not words:
        raise InputError(f"name a command: {', '.join(names)}")
    if words[0] in ("-h", "--help", "help"):
        print(_overview(names))
        return DONE
    if words[0] == "--version":
        from paddle_tune import __version__

        print(f"{PROGRAM} {__version__}")
        return DONE
    name = words[0].replace("_", "-")
    if name not in names:
        close = difflib.get_close_matches(name, names, n=1)
        hint = f"did you mean {close[0]}? The" if close else "the"
        raise InputError(
            f"unknown command {excerpt(words[0])}; {hint} commands are {', '.join(names)}"
        )
    command = importlib.import_module(f"{commands.__name__}.{name.replace('-', '_')}")
    parser = Parser(
        prog=f"{PROGRAM} {name}",
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(parser)
    try:
        args = parser.parse_args(words[1:])
    except SystemExit:  # It has printed the help.
        return DONE
    status: int = command.run(args)
    return status


def _overview(names: list[str]) -> str:
    lines = [f"usage: {PROGRAM} COMMAND [OPTION...]", "", "commands:"]
    for name in names:
        # Read and not imported, so that help works on a broken install too.
        source = Path(commands.__path__[0], name.replace("-", "_") + ".py").read_bytes()
        summary = (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
        lines.append(f"  {name:<17}{summary}")
    return "\n".join([*lines, "", f"`{PROGRAM} COMMAND --help` lists a command's options."])
