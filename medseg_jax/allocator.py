"""glibc's allocator, tuned for steps on a CPU, where XLA allocates all temporaries anew as one block."""

import ctypes
import importlib.util
import mmap
import os
import platform
import time

# From glibc's malloc.h.
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -4, -8
_SMALLEST_CHUNK, _CHUNK_HEADER = 32, 8
_GAPS, _GAP_BYTES = 16, 2**28
# Aligning a block that starts here, to 32 or 64 bytes, leaves too little behind it to be split off.
_ALIGNMENT, _TIDY_OFFSET = 64, 48
_MARGIN_BYTES, _PATIENCE_SECONDS = 2**20, 0.1
_libc: ctypes.CDLL | None = None


def share_one_heap() -> bool:
    """Whether new threads now use the main heap, the only one that can keep a large block.

    A thread never leaves its heap, and XLA starts its own as soon as JAX looks for devices.
    """
    plugins = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    for_accelerator = plugins and os.environ.get("JAX_PLATFORMS") != "cpu"
    tuned_by_user = any(name.startswith("MALLOC_") for name in os.environ) or any(
        "alloc" in os.environ.get(name, "") for name in ("GLIBC_TUNABLES", "LD_PRELOAD")
    )
    if platform.libc_ver()[0] != "glibc" or for_accelerator or tuned_by_user:
        return False
    return bool(ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1))


def keep_freed_memory() -> None:
    """Stop glibc from handing a step's gigabytes of temporaries back, only to fault them in again."""
    global _libc
    if _libc or not share_one_heap():
        return
    _libc, address, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
    _libc.malloc.restype = _libc.realloc.restype = address
    _libc.malloc.argtypes, _libc.realloc.argtypes, _libc.free.argtypes = [size], [address, size], [address]
    _libc.madvise.argtypes = [address, size, ctypes.c_int]
    for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_MXFAST, 0)):
        _libc.mallopt(option, value)

    # Small blocks would settle in the space that the temporaries leave, and force them to move on to new
    # memory. Free gaps, fenced apart and never touched, take most of them instead and cost nothing.
    blocks = [_libc.malloc(size) for _ in range(_GAPS) for size in (_GAP_BYTES, _GAP_BYTES // 64)]
    for gap in blocks[::2]:
        _libc.free(gap)


class Workspace:
    """Keeps the temporaries of one step after another in the same memory.

    Left alone they come to fill three places. glibc splits a crumb off the end of an aligned block, its
    thread cache holds on to that, and the space is then a few bytes too small for the next (bug 30723).
    Turning that cache off ends the growth, but makes a step a quarter slower.
    """

    def __init__(self, size: int) -> None:
        self._size, self._place = size + _MARGIN_BYTES, 0

    def prepare(self) -> None:
        """Call between the end of one step and the start of the next."""
        if not _libc or self._size <= _GAP_BYTES:
            return
        if moved := not self._await_place(_libc):
            _libc.malloc_trim(0)
        if not (block := _libc.malloc(self._size)):  # Memory is short, which the step will report.
            return
        if moved:
            _libc.madvise(block - block % mmap.PAGESIZE, self._size, mmap.MADV_HUGEPAGE)
        # A spacer of a few dozen bytes stays, so that XLA's block starts where no crumb arises.
        spacer = _SMALLEST_CHUNK + (_TIDY_OFFSET - block - _SMALLEST_CHUNK) % _ALIGNMENT
        self._place = _libc.realloc(block, spacer - _CHUNK_HEADER)

    def release(self) -> None:
        """Hand the memory back, before other work that may need its own."""
        if _libc and self._place:
            self._await_place(_libc)
            _libc.malloc_trim(0)
            self._place = 0

    def _await_place(self, libc: ctypes.CDLL) -> bool:
        """Whether the next block would lie where the last did. XLA frees that a moment after its results."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._place and time.monotonic() < deadline:
            block = libc.malloc(self._size)
            libc.free(block)
            if abs((block or 0) - self._place) <= _MARGIN_BYTES:
                return True
            time.sleep(0.001)
        return False
