"""Logs with a JSON line per step or epoch, and the thread that keeps the step's log."""

import json
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
from etils import epath

from medseg_jax.errors import UserError
from medseg_jax.files import is_local, write_atomically

Line = dict[str, Any]
_STEPS_IN_FLIGHT = 2
_UPLOAD_SECONDS = 5


def read_lines(path: epath.Path) -> list[Line]:
    """A last line without its newline was cut short by a crash, and is left out."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Log:
    def __init__(self, path: epath.Path, up_to_step: int) -> None:
        """Lines after `up_to_step` are dropped: a resumed run is about to repeat those steps."""
        self._path = path
        self._lines = [json.dumps(line) + "\n" for line in read_lines(path) if line["step"] <= up_to_step]
        self._upload()

    def append(self, line: Line) -> None:
        text = json.dumps(line) + "\n"
        if is_local(self._path):
            with self._path.open("a") as file:
                file.write(text)
            return
        # Objects in a bucket cannot be appended to.
        self._lines.append(text)
        if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self._upload()

    def flush(self) -> None:
        if not is_local(self._path):
            self._upload()

    def _upload(self) -> None:
        write_atomically(self._path, "".join(self._lines))
        self._uploaded = time.monotonic()


class StepRecorder:
    """Waits for each step's metrics in a thread, so that the loop can already start the next step."""

    def __init__(self, on_step: Callable[[Line], None]) -> None:
        self._on_step = on_step
        self._queue: queue.Queue[tuple[int, Mapping[str, jax.Array]] | None] = queue.Queue(_STEPS_IN_FLIGHT)
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> "StepRecorder":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.put(None)
        self._thread.join()

    def record(self, step: int, metrics: Mapping[str, jax.Array]) -> None:
        if self._error:
            raise self._error
        self._queue.put((step, metrics))

    def wait(self) -> None:
        """Return once every step so far is logged and known to be finite."""
        self._queue.join()
        if self._error:
            raise self._error

    def _work(self) -> None:
        previous = time.perf_counter()
        for step, metrics in iter(self._queue.get, None):
            try:
                values = {name: float(value) for name, value in metrics.items()}
                now = time.perf_counter()
                if not all(map(math.isfinite, values.values())):
                    raise UserError(
                        f"The loss or its gradient is not finite at step {step}. What was saved before it is "
                        "intact. Start a new run with a lower train.learning_rate."
                    )
                if self._error is None:
                    self._on_step({"step": step, **values, "seconds": round(now - previous, 6)})
                previous = now
            except Exception as error:  # Raised again in the loop's thread.
                self._error = self._error or error
            finally:
                self._queue.task_done()
