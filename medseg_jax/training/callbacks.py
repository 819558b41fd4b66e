"""A program's own functions of steps and validations, called in order and in its own thread."""

import collections
from collections.abc import Callable

import numpy as np

from medseg_jax.runtime import cluster
from medseg_jax.training.history import Line

Callback = Callable[[Line], object]


class Callbacks:
    """Creating it is a collective, as is `asks_to_stop`. Each process may have callbacks of its own."""

    def __init__(self, on_step: Callback | None = None, on_validation: Callback | None = None) -> None:
        self._on_step, self._on_validation = on_step, on_validation
        self._finished: collections.deque[Line] = collections.deque()
        self.may_stop = any(cluster.gather(on_validation is not None))

    def note_step(self, line: Line) -> None:
        """From the thread that follows the devices."""
        if self._on_step:
            self._finished.append(dict(line))

    def report_steps(self, up_to: int) -> None:
        while self._on_step and self._finished and self._finished[0]["step"] <= up_to:
            self._on_step(self._finished.popleft())

    def asks_to_stop(self, validation: Line) -> bool:
        self.report_steps(validation["step"])
        if not self.may_stop:
            return False
        answer = self._on_validation(dict(validation)) if self._on_validation else None
        # Only a boolean counts, since a logger may return anything.
        return any(cluster.gather(isinstance(answer, bool | np.bool_) and bool(answer)))
