"""Stopping between steps when asked to."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental.multihost_utils import reached_preemption_sync_point

from medseg_jax import cluster


@contextlib.contextmanager
def deferred_signals() -> Iterator[Callable[[int], int | None]]:
    """Hold back the first Ctrl-C or SIGTERM. A second one acts as usual.

    Ask the function at every step. It gives the signal at the step on which all processes are to stop.
    """
    received: list[int] = []
    shared = cluster.is_shared()
    # Among several processes, JAX catches SIGTERM on any of them and has all agree on a step.
    agreed = shared and jax.config.values["jax_enable_preemption_service"]
    numbers = [signal.SIGINT] * agreed if shared else [signal.SIGINT, signal.SIGTERM]
    in_main_thread = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in numbers if in_main_thread}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def defer(number: int, _: object) -> None:
        received.append(number)
        restore()
        if agreed:
            signal.raise_signal(signal.SIGTERM)

    def signal_at(step: int) -> int | None:
        if not agreed:
            return next(iter(received), None)
        return next(iter(received), signal.SIGTERM) if reached_preemption_sync_point(step) else None

    for number in usual:
        signal.signal(number, defer)
    try:
        yield signal_at
    finally:
        restore()
