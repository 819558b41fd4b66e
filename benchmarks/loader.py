"""The loader alone, on as many prepared images as BUSI trains on, with one core and with all."""

import functools
import os
import statistics
from unittest import mock

from etils import epath

from benchmarks.commands import scratch
from benchmarks.timing import take_turns
from medseg_jax.config.settings import DataSettings, Folder
from medseg_jax.data import store
from medseg_jax.data.layouts import read_cases
from medseg_jax.data.loader import plan_batches, read_batches
from medseg_jax.data.phantoms import write_phantoms
from medseg_jax.data.preprocessing import Stretch
from medseg_jax.runtime import process

_IMAGES, _BATCH_SIZE, _STEPS = 624, 32, 200


def _read(examples, cores):
    os.sched_setaffinity(0, cores)
    for _ in read_batches(plan_batches(examples, _BATCH_SIZE, 0, _STEPS)):
        pass


def rates(options):
    """A data set of this size stays in memory. A larger one is read from its file in every epoch."""
    process.configure()
    cores, readers = sorted(os.sched_getaffinity(0)), {}
    with scratch() as folder, process.tuned_for_work():
        write_phantoms(epath.Path(folder / "scans"), {"train": _IMAGES})
        cases = read_cases(Folder(path=str(folder / "scans")), DataSettings())
        for title, kept_bytes in (("In memory", store._LARGEST_KEPT_BYTES), ("From the file", 0)):
            with mock.patch.object(store, "_LARGEST_KEPT_BYTES", kept_bytes):
                examples = store.prepare(cases, Stretch(224))
            for count in sorted({1, len(cores)}):
                name = f"{title}, {count} of {len(cores)} cores"
                readers[name] = functools.partial(_read, examples, cores[:count])
        for name, seconds in take_turns(readers, options.rounds).items():
            each = [_BATCH_SIZE * _STEPS / time for time in seconds]
            print(f"{name:<30}{statistics.median(each):6.0f} images/s ({min(each):.0f} to {max(each):.0f})")
