"""What a run notes as it goes: JSON lines, TensorBoard events, and a profiler trace on request."""

import contextlib
import os
import time

import jax
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from medseg_jax.training.history import GrowingFile, Line, Log
from medseg_jax.training.run import Run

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
        self._folder = run.tensorboard
        # No writer with a thread of its own: when the disk fills, that dies and its callers wait for ever.
        self._events = RecordWriter(GrowingFile(self._folder / f"events.out.tfevents.{time.time():.3f}"))
        self._write_event(file_version="brain.Event:2")
        # TensorBoard then forgets the steps that a resumed run repeats.
        self._write_event(step=steps_done + 1, session_log=SessionLog(status=SessionLog.START))
        first = steps_done + _STEPS_BEFORE_PROFILE
        self._profiled, self._profiler = range(first, first + (profile_steps or 0)), contextlib.ExitStack()

    def step(self, line: Line) -> None:
        self._history.append(line)
        self._write_scalars("train", line)
        if self._profiled and line["step"] == self._profiled.start:
            self._profiler.enter_context(jax.profiler.trace(os.fspath(self._folder)))
        if line["step"] == self._profiled.stop:
            self._profiler.close()

    def validation(self, line: Line) -> None:
        self._validation.append(line)
        self._write_scalars("validation", line)

    def flush(self) -> None:
        self._history.flush()
        self._validation.flush()
        self._events.flush()

    def close(self) -> None:
        self._profiler.close()
        for file in (self._history, self._validation, self._events):
            file.close()

    def _write_scalars(self, group: str, line: Line) -> None:
        scalars = {f"{group}/{name}": value for name, value in line.items() if isinstance(value, float)}
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write_event(step=line["step"], summary=Summary(value=values))

    def _write_event(self, **fields: object) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
