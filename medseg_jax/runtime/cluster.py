"""The processes of one job, and the messages between them. Alone, a process is a job of one.

Every process must call `gather` and `from_leader` equally often and in the same order.
"""

import contextlib
import functools
import importlib.util
import itertools
import json
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from etils import epath
from jax._src import distributed, xla_bridge

from medseg_jax.errors import UserError
from medseg_jax.runtime import gpus
from medseg_jax.runtime.console import console, say
from medseg_jax.runtime.launchers import launched_job
from medseg_jax.runtime.process import configure_for_python
from medseg_jax.storage.files import write_atomically

T = TypeVar("T")
_POLL_MILLISECONDS, _PARTING_SECONDS = 1000, 5
_rounds = itertools.count()


def join_job() -> None:
    """Connect to the job's other processes, if Slurm, Open MPI or a TPU slice launched several.

    `train` does it by itself. Call it first in a program that uses JAX before then.

    Example:
        medseg_jax.join_job()
        print(jax.process_index(), jax.devices())
    """
    configure_for_python()
    if not jax.distributed.is_initialized():
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
        initialize = functools.partial(jax.distributed.initialize, heartbeat_timeout_seconds=_patience())
        if job := launched_job():
            if xla_bridge.backends_are_initialized():
                raise UserError(
                    "This process is one of several, but has already used JAX by itself. Call "
                    "medseg_jax.join_job() at the start of the program."
                )
            initialize(**job)
            _take_gpus()
        elif _may_be_on_tpu() and not xla_bridge.backends_are_initialized():
            with contextlib.suppress(ValueError):  # There is no slice to be found.
                initialize()
    if is_shared():
        console.quiet = not is_leader()
        _compile_alike()


def _may_be_on_tpu() -> bool:
    return bool(importlib.util.find_spec("libtpu")) and jax.config.values["jax_platforms"] != "cpu"


def _take_gpus() -> None:
    """A collective. It must precede the first question about devices or processes, which opens the GPUs."""
    index, count = distributed.global_state.process_id, distributed.global_state.num_processes
    own = gpus.visible_gpus()
    seen = _exchange(list(own), index, count, "gpus")
    shares = gpus.divide(seen)
    if own:
        jax.config.update("jax_cuda_visible_devices", ",".join(str(own[gpu]) for gpu in shares[index]))
    total, used = len(set().union(*seen)), sum(map(len, shares))
    if used < total and index == 0:
        say(
            f"Only {used} of this job's {total} GPUs will work, because every process needs equally many. "
            "Start one process for each GPU to use them all."
        )


def _compile_alike() -> None:
    """Only the leader fills the cache. If it alone skipped compiling, the rest would await its autotuning."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    token = epath.Path(folder or tempfile.gettempdir()) / f".{from_leader(lambda: uuid.uuid4().hex)}"
    from_leader(lambda: write_atomically(token, ""))
    if not all(gather(bool(folder) and token.exists())):
        jax.config.update("jax_enable_compilation_cache", False)
    from_leader(token.unlink)


def _patience() -> int:
    setting = os.environ.get("MEDSEG_HEARTBEAT_SECONDS") or "100"
    if not setting.isdecimal() or not int(setting):
        raise UserError(f"MEDSEG_HEARTBEAT_SECONDS is {setting!r}. Set it to a whole number of seconds.")
    return int(setting)


def is_shared() -> bool:
    return jax.distributed.is_initialized() and distributed.global_state.num_processes > 1


def is_leader() -> bool:
    """Whether this is the one process that writes logs, models and reports."""
    return not is_shared() or jax.process_index() == 0


def own_share(items: Sequence[T]) -> Sequence[T]:
    """This process's stretch of `items`. The shares, joined in order, are the whole."""
    index, count = (jax.process_index(), jax.process_count()) if is_shared() else (0, 1)
    return items[len(items) * index // count : len(items) * (index + 1) // count]


def gather(value: Any) -> list[Any]:
    """Every process's `value`, in order. It travels as JSON, and the wait has no time limit."""
    if not is_shared():
        return [value]
    number, index = next(_rounds), jax.process_index()
    values = _exchange(value, index, jax.process_count(), str(number))
    if number:  # All have begun this round, so all have read the one before.
        _store().key_value_delete(f"medseg/{number - 1}/{index}/value")
    return values


def from_leader(work: Callable[[], Any]) -> Any:
    """Only the leader does `work`. The rest wait, and all get its result, as by `gather`."""
    return gather(work() if is_leader() else None)[0]


def first_answer(question: str, work: Callable[[], T]) -> T:
    """The result of whichever process finishes its `work` first, as JSON. None waits for another."""
    if not is_shared():
        return work()
    key = f"medseg/answers/{question}"
    if not _store().key_value_dir_get(key):
        answer = json.dumps(work())
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # The store never overwrites.
            _store().key_value_set(f"{key}/value", answer)
    return json.loads(_wait_for(f"{key}/value"))


def leave(status: int) -> None:
    """End a process that failed, without the orderly shutdown in which it would wait for all the others."""
    if not is_shared():
        return
    sys.stdout.flush()
    # Not `jax.process_index()`: before the devices are open, that too waits for the others.
    index, count = distributed.global_state.process_id, distributed.global_state.num_processes
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        _store().key_value_set(f"medseg/left/{index}", "")
        # The store ends with process 0, and takes down any process that has not yet said why it stops.
        deadline = time.monotonic() + _PARTING_SECONDS
        while index == 0 and len(_departed()) < count and time.monotonic() < deadline:
            time.sleep(0.1)
    os._exit(status)


def _exchange(value: Any, index: int, count: int, topic: str) -> list[Any]:
    _store().key_value_set(f"medseg/{topic}/{index}/value", json.dumps(value))
    return [json.loads(_wait_for(f"medseg/{topic}/{other}/value")) for other in range(count)]


def _wait_for(key: str) -> str:
    while True:
        try:
            return _store().blocking_key_value_get(key, _POLL_MILLISECONDS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
        if departed := _departed():
            raise UserError(f"Process {departed[0]} of this job has stopped. Its own output says why.")


def _departed() -> list[str]:
    return [key.rpartition("/")[2] for key, _ in _store().key_value_dir_get("medseg/left/")]


def _store() -> Any:
    # JAX's public collectives time out, or keep a device busy, while one process works for an hour.
    return distributed.global_state.client
