"""Stopping between steps when asked to."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(Exception):
    """Training stopped on a signal, with its state saved."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(f"Stopped and saved at step {step}. Run the same command to resume.")
        self.signal_number = signal_number


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect the first Ctrl-C or SIGTERM in a list instead of dying. A second one acts as usual."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in _SIGNALS if in_main_thread}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def defer(number: int, _: object) -> None:
        received.append(number)
        restore()

    for number in usual:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        restore()
