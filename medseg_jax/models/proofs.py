"""Checks that take seconds, so that the cache remembers what has passed them."""

import contextlib
from collections.abc import Callable

from medseg_jax.storage.cache import cache_root
from medseg_jax.storage.files import write_atomically
from medseg_jax.storage.hashes import fingerprint


def check_once(check: Callable[[], None], *inputs: object) -> None:
    """`check` raises or passes by its `inputs` alone."""
    proof = cache_root() / "fitting" / fingerprint(*inputs)
    with contextlib.suppress(OSError):
        proof.read_bytes()
        return
    check()
    with contextlib.suppress(OSError):
        write_atomically(proof, "")
