"""Results of frozen models, kept in the cache."""

import contextlib
import hashlib
import io
from collections.abc import Callable, Sequence

import numpy as np

from medseg_jax.cache import claim, trim
from medseg_jax.files import write_atomically

_BYTES_BETWEEN_TRIMS = 1e9


class ArrayCache:
    """Arrays on disk, by a hash of all that they depend on. Once the cache is full, it only computes."""

    def __init__(self, name: str, *context: object) -> None:
        self._key = f"{name}-{fingerprint(*context)}"
        self._folder = claim(self._key)
        self._allowance, self._full = 0.0, False

    def get(self, inputs: Sequence[object], compute: Callable[[], np.ndarray]) -> np.ndarray:
        path = self._folder / f"{fingerprint(*inputs)}.npy"
        with contextlib.suppress(FileNotFoundError, ValueError, EOFError):
            return np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
        array = compute()
        if self._allowance < array.nbytes and not self._full:
            claim(self._key)
            self._allowance = min(trim(), _BYTES_BETWEEN_TRIMS)
            self._full = self._allowance < array.nbytes
        if not self._full:
            content = io.BytesIO()
            np.save(content, array)
            write_atomically(path, content.getvalue())
            self._allowance -= array.nbytes
        return array


def fingerprint(*parts: object) -> str:
    """A hash of arrays and bytes by their content, and of anything else by its `repr`.

    Runs and models store its results, so it must not change.
    """
    digest = hashlib.sha256()
    for part in parts:
        content = part.tobytes() if isinstance(part, np.ndarray) else part
        digest.update(
            hashlib.sha256(content if isinstance(content, bytes) else repr(content).encode()).digest()
        )
    return digest.hexdigest()[:32]
