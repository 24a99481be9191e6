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
from pathlib import Path

from paddle_tune.cli import commands
from paddle_tune.cli.arguments import Parser
from paddle_tune.cli.output import notice
from paddle_tune.errors import InputError, excerpt

PROGRAM = "paddle-tune"
DONE, FAILED, BAD_INPUT = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    return guarded(lambda: _dispatch(words))


def guarded(work: Callable[[], int]) -> int:
    """Runs `work` for its exit status. Only a bug of ours shows a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names from files, in any locale.
    try:
        status = work()
        sys.stdout.flush()
        return status
    except InputError as error:
        return _stop(BAD_INPUT, f"error: {error}")
    except KeyboardInterrupt:
        return _stop(128 + signal.SIGINT, "interrupted; what was saved is kept")
    except BrokenPipeError:  # As in `| head`: the reader has what it wanted.
        _flush_or_drop_stdout()
        return 128 + signal.SIGPIPE
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _stop(FAILED, f"error: {place}{error.strerror or error}")
    except MemoryError:
        return _stop(FAILED, "error: out of memory")
    except (ImportError, RuntimeError) as error:  # A missing part, or a device that failed.
        return _stop(FAILED, f"error: {error}")


def _stop(status: int, message: str) -> int:
    _flush_or_drop_stdout()
    notice(f"{PROGRAM}: {message}")
    return status


def _flush_or_drop_stdout() -> None:
    try:
        sys.stdout.flush()
    except OSError:  # Python would try again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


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
