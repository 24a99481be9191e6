"""SIGTERM and SIGHUP, with which Docker and Slurm stop a job, unwind it as Ctrl-C does."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextmanager
def as_interrupts() -> Iterator[None]:
    """Unless the block catches `Terminated`, the signal then ends the process as it would have.

    A signal that the program handles or ignores, as under nohup, is left alone.
    """
    is_main = threading.current_thread() is threading.main_thread()
    taken = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP)
        if is_main and signal.getsignal(number) == signal.SIG_DFL
    ]
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # The two often come together, and the second must not end a save.
            raise Terminated(number)

    is_handled = False
    try:
        for number in taken:
            signal.signal(number, stop)
        yield
        is_handled = True
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received and not is_handled:
            signal.raise_signal(received[0])
