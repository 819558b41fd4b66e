"""Process-wide settings. The command takes them; importing a package never does."""

import ctypes
import logging
import os
import platform

from medseg_jax.cache import cache_root
from medseg_jax.files import is_local

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_COMPILATION_CACHE_BYTES = 2 * 10**9


def keep_freed_memory() -> None:
    """Stop glibc from handing a step's gigabytes of temporaries back, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def configure() -> None:
    """Call before JAX is imported. Settings in the environment win."""
    keep_freed_memory()
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and is_local(cache_root()):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = os.fspath(cache_root() / "compiled")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_COMPILATION_CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    # TFDS and Orbax warn about their own ordinary workings.
    logging.getLogger("absl").setLevel(logging.ERROR)
    # Only its tokenizers are used, so its advice to install PyTorch is wrong here.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
