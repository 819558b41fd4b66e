"""Stopping between steps when asked to."""

import signal
import threading
import time
from typing import Any

from medseg_jax.runtime import cluster

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_BETWEEN_POLLS = 2


class DeferredSignals:
    """Holds back SIGTERM, which Slurm may send twice, and Ctrl-C. After either, Ctrl-C acts as usual.

    JAX's pre-emption service acts once only, and goes deaf if signalled before a resumed run's first step.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._usual: dict[int, Any] = {}
        self._interval, self._countdown, self._polled = 1, 1, time.monotonic()

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():
            self._usual = {number: signal.signal(number, self._defer) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)

    def poll(self, now: bool = False) -> int | None:
        """Call at every step. It gives a signal to any process to all of them, at one and the same step."""
        self._countdown -= 1
        if cluster.is_shared() and self._countdown and not now:
            return None
        answers = cluster.gather([self._received, time.monotonic() - self._polled])
        # Quick steps should not each wait for the network. All go by the leader's clock.
        self._interval = (
            self._interval + 1 if answers[0][1] < _SECONDS_BETWEEN_POLLS else max(self._interval // 2, 1)
        )
        self._countdown, self._polled = self._interval, time.monotonic()
        return next((number for number, _ in answers if number), None)

    def _defer(self, number: int, _: object) -> None:
        self._received = number
        signal.signal(signal.SIGINT, self._usual[signal.SIGINT])
