"""Writing snapshots of a run from a thread, so that no step waits for the disk."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from medseg_jax.runtime import cluster
from medseg_jax.training.checkpoints import LATEST_KEPT, EarlyStopping
from medseg_jax.training.step import TrainState

_SECONDS_BETWEEN_FLUSHES = 5


class Snapshot(NamedTuple):
    """A copy of the state after `step`, which later steps leave alone. A new best alone is not urgent."""

    step: int
    state: TrainState
    stopping: EarlyStopping
    is_urgent: bool


class Saver:
    """Calls `write` on snapshots in order. It calls `flush` before each, and every few seconds without one.

    One that is not urgent waits for those seconds to pass, or epochs of a split second would keep the disk
    and a core busy. A waiting snapshot is skipped once later ones would have it deleted anyway. So only a few
    wait, and the run ends with the same files.
    """

    def __init__(self, flush: Callable[[], None], write: Callable[[Snapshot], None]) -> None:
        self._flush, self._write = flush, write
        self._waiting: list[Snapshot] = []
        self._changed, self._closed = threading.Condition(), False

    def __enter__(self) -> "Saver":
        thread = ThreadPoolExecutor(1)
        self._outcome = thread.submit(self._work)
        thread.shutdown(wait=False)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if failure is None:
            self._outcome.result()
        elif not cluster.is_shared():  # Otherwise a snapshot may wait for ever for a lost process's part.
            self._outcome.exception()

    def submit(self, snapshot: Snapshot) -> None:
        with self._changed:
            waiting = [*self._waiting, snapshot]
            # A checkpoint needs its best model to be on the disk before it.
            needed = {
                step for each in waiting[-LATEST_KEPT:] for step in (each.step, each.stopping.best_step)
            }
            self._waiting = [each for each in waiting if each.step in needed]
            self._changed.notify()

    def raise_failure(self) -> None:
        """Whatever stopped the writing, such as a full disk."""
        if self._outcome.done():
            self._outcome.result()

    def _has_urgent_work(self) -> bool:
        return self._closed or any(snapshot.is_urgent for snapshot in self._waiting)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._has_urgent_work, _SECONDS_BETWEEN_FLUSHES)
                if self._closed and not self._waiting:
                    return
                snapshot = self._waiting.pop(0) if self._waiting else None
            self._flush()
            if snapshot:
                self._write(snapshot)
