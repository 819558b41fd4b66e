"""Results of frozen models, kept in the cache."""

import contextlib
import io
import threading
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from medseg_jax.storage.cache import claim, hold, trim
from medseg_jax.storage.files import is_local, write_atomically
from medseg_jax.storage.hashes import fingerprint

_BYTES_BETWEEN_TRIMS = 1e9
# Of a cache in a bucket. The operating system does the same for a disk.
_BYTES_IN_MEMORY = 2**30


class ArrayCache:
    """Arrays on disk, by a hash of all that they depend on. Once the cache is full, it only computes.

    Threads read and write side by side, and compute one at a time.
    """

    def __init__(self, name: str, *context: object) -> None:
        self._key = f"{name}-{fingerprint(*context)}"
        self._folder = hold(claim(self._key), self)
        self._allowance, self._full = 0.0, False
        self._computing, self._tables = threading.Lock(), threading.Lock()
        self._entry_locks: MutableMapping[str, Any] = weakref.WeakValueDictionary()
        self._in_memory: dict[str, np.ndarray] = {}
        self._free_memory = 0 if is_local(self._folder) else _BYTES_IN_MEMORY

    def get(self, inputs: Sequence[object], compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Callers must not change the array, which may be shared."""
        name = f"{fingerprint(*inputs)}.npy"
        with self._tables:
            entry_lock = self._entry_locks.setdefault(name, threading.Lock())
        with entry_lock:  # A second thread that wants the same array finds the first one's.
            if name in self._in_memory:
                return self._in_memory[name]
            array = self._read_or_compute(self._folder / name, compute)
            with self._tables:
                # Nothing is evicted: an epoch reads every array once, so none is likelier than another.
                if array.nbytes <= self._free_memory:
                    self._in_memory[name] = array
                    self._free_memory -= array.nbytes
        return array

    def _read_or_compute(self, path: epath.Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
        with contextlib.suppress(FileNotFoundError, ValueError, EOFError):
            return np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
        with self._computing:
            array = compute()
            has_room = self._reserve(array.nbytes)
        if has_room:
            content = io.BytesIO()
            np.save(content, array)
            write_atomically(path, content.getvalue())
        return array

    def _reserve(self, size: int) -> bool:
        if self._allowance < size and not self._full:
            claim(self._key)
            self._allowance = min(trim(), _BYTES_BETWEEN_TRIMS)
            self._full = self._allowance < size
        self._allowance -= size
        return not self._full
