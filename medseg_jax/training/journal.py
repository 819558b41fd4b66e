"""What a run notes as it goes: JSON lines, TensorBoard events, and a profiler trace on request."""

import contextlib
import os
import time
from collections.abc import Mapping

import jax
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from medseg_jax.training.history import Line, Log
from medseg_jax.training.run import Run

_EVENT_FLUSH_SECONDS = 10
# The first steps compile and warm up.
_STEPS_BEFORE_PROFILE = 2


class Journal:
    """The base keeps nothing, which suits every process but the leader."""

    def step(self, line: Line) -> None: ...

    def validation(self, line: Line) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class RunJournal(Journal):
    def __init__(self, run: Run, steps_done: int, profile_steps: int | None) -> None:
        self._history, self._validation = Log(run.history, steps_done), Log(run.validation, steps_done)
        self._folder, self._flushed = run.tensorboard, time.monotonic()
        self._folder.mkdir(exist_ok=True)
        # Not SummaryWriter: when the disk fills, its thread dies and its callers wait for ever.
        self._events = EventsWriter(os.fspath(self._folder / "events"))
        # TensorBoard then forgets the steps that a resumed run repeats.
        restart = SessionLog(status=SessionLog.START)
        self._events.write_event(Event(wall_time=time.time(), step=steps_done + 1, session_log=restart))
        first = steps_done + _STEPS_BEFORE_PROFILE
        self._profiled, self._profiler = range(first, first + (profile_steps or 0)), contextlib.ExitStack()

    def step(self, line: Line) -> None:
        self._history.append(line)
        self._write_event("train", line)
        if self._profiled and line["step"] == self._profiled.start:
            self._profiler.enter_context(jax.profiler.trace(os.fspath(self._folder)))
        if line["step"] == self._profiled.stop:
            self._profiler.close()

    def validation(self, line: Line) -> None:
        self._validation.append(line)
        self._write_event("validation", line)

    def flush(self) -> None:
        self._history.flush()
        self._validation.flush()
        self._events.flush()

    def close(self) -> None:
        self._profiler.close()
        self._events.close()

    def _write_event(self, group: str, line: Mapping[str, object]) -> None:
        values = [
            Summary.Value(tag=f"{group}/{name}", simple_value=value)
            for name, value in line.items()
            if isinstance(value, float)
        ]
        self._events.write_event(
            Event(wall_time=time.time(), step=line["step"], summary=Summary(value=values))
        )
        if time.monotonic() - self._flushed > _EVENT_FLUSH_SECONDS:
            self._events.flush()
            self._flushed = time.monotonic()
