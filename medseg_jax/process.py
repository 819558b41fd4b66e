"""Process-wide settings. The command takes them; importing a package never does."""

import ctypes
import importlib.util
import logging
import os
import platform

from medseg_jax.cache import cache_root
from medseg_jax.files import is_local

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_GAPS, _GAP_BYTES = 16, 2**28
_COMPILATION_CACHE_BYTES = 2 * 10**9


def keep_freed_memory() -> None:
    """Stop glibc from handing a CPU step's gigabytes of temporaries back, only to fault them in again."""
    for_accelerator = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if platform.libc_ver()[0] != "glibc" or for_accelerator:
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
        libc.mallopt(option, value)

    # Small blocks would settle in the space that the temporaries leave, and force them to move on to new
    # memory. Free gaps, fenced apart and never touched, take the small blocks instead and cost nothing.
    blocks = [libc.malloc(size) for _ in range(_GAPS) for size in (_GAP_BYTES, _GAP_BYTES // 64)]
    for gap in blocks[::2]:
        libc.free(gap)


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
