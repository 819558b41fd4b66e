"""Following the steps' results from a thread, so that the loop can already start the next step."""

import collections
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

import jax

from medseg_jax.training.history import Line

# The devices have this much work queued, which covers a pause of the host.
STEPS_IN_FLIGHT = 8
# Long steps need no such cover, and a signal would wait for them all.
_LONG_STEP_SECONDS, _LONG_STEPS_IN_FLIGHT = 0.25, 2


class NotFinite(Exception):
    def __init__(self, step: int, quantity: str) -> None:
        self.step, self.quantity = step, quantity


class StepRecorder:
    """A step's failure surfaces a fixed number of steps later, and so at the same point in every process."""

    def __init__(self, on_step: Callable[[Line], None]) -> None:
        self._on_step, self._thread = on_step, ThreadPoolExecutor(1)
        self._pending: collections.deque[tuple[int, Future[None]]] = collections.deque()
        self._previous, self._failed = time.perf_counter(), False
        self.logged_step, self._last_seconds = 0, 0.0

    def __enter__(self) -> "StepRecorder":
        return self

    def __exit__(self, *_: object) -> None:
        # A step that waits for a lost process may never end.
        self._failed = True
        self._thread.shutdown(wait=False, cancel_futures=True)

    def record(self, step: int, metrics: Mapping[str, jax.Array]) -> None:
        self._pending.append((step, self._thread.submit(self._note, step, metrics)))
        self.wait(step - STEPS_IN_FLIGHT)
        if (
            self._last_seconds > _LONG_STEP_SECONDS
        ):  # This wait raises nothing, so processes may differ in it.
            wait([future for queued, future in self._pending if queued <= step - _LONG_STEPS_IN_FLIGHT])

    def wait(self, step: int) -> None:
        """Return once the steps up to this one are logged and known to be finite."""
        while self._pending and self._pending[0][0] <= step:
            self._pending.popleft()[1].result()

    def _note(self, step: int, metrics: Mapping[str, jax.Array]) -> None:
        values, now = {name: float(value) for name, value in metrics.items()}, time.perf_counter()
        if self._failed:
            return
        self._failed = True  # Until this step is logged: the history must have no gap.
        if not all(map(math.isfinite, values.values())):
            raise NotFinite(step, "gradient" if math.isfinite(values["loss"]) else "loss")
        self._on_step({"step": step, **values, "seconds": round(now - self._previous, 6)})
        self._last_seconds = now - self._previous
        self._previous, self._failed, self.logged_step = now, False, step
