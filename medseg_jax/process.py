"""Process-wide settings. The command takes them; importing a package never does."""

import atexit
import gc
import logging
import os
import warnings

from medseg_jax.allocator import keep_freed_memory
from medseg_jax.cache import local_root
from medseg_jax.files import is_local

_COMPILATION_CACHE_BYTES = 2 * 10**9
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def configure() -> None:
    """Call before JAX is imported. Settings in the environment win."""
    keep_freed_memory()
    # Importing and tracing make millions of lasting objects, which the collector would keep searching.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = os.fspath(local_root() / "compiled")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_COMPILATION_CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    if not is_local(os.environ["JAX_COMPILATION_CACHE_DIR"]):
        # JAX would hand XLA a subfolder for its autotuning on GPUs, and XLA cannot open a bucket.
        os.environ.setdefault("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")
    # TFDS and Orbax warn about their ordinary workings, and log tracebacks of errors that they also raise.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    # Only its tokenizers are used, so its advice to install PyTorch is wrong here.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
