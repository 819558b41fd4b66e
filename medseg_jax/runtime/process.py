"""Process-wide settings, which the command takes at its start and a Python program with its first model."""

import atexit
import contextlib
import gc
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

from medseg_jax.allocator import keep_freed_memory
from medseg_jax.storage.cache import local_root
from medseg_jax.storage.files import is_local

_COMPILATION_CACHE_BYTES = 2 * 10**9
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def configure() -> None:
    """Call before JAX is imported. Settings in the environment win."""
    keep_freed_memory()
    atexit.register(gc.freeze)
    for name, value in _cache_settings(os.environ.get("JAX_COMPILATION_CACHE_DIR")).items():
        os.environ[name.upper()] = str(value)


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Importing and tracing make millions of lasting objects, which the collector would keep searching."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], _OBJECTS_BETWEEN_COLLECTIONS))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def tuned_for_work() -> Iterator[None]:
    """Settings for the length of a command or a public function. Also a decorator."""
    logger = logging.getLogger("absl")
    level = logger.level
    # TFDS and Orbax warn about their ordinary workings, and log tracebacks of errors that they also raise.
    logger.setLevel(level or logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    # Only its tokenizers are used, so its advice to install PyTorch is wrong here.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        with collecting_rarely():
            yield
    finally:
        logger.setLevel(level)


def configure_for_python() -> None:
    """Those that make the command fast, for a program that has imported JAX. Its own settings win."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    keep_freed_memory()
    # In a job, a cache that only some processes see can stall the others.
    if jax.config.values["jax_compilation_cache_dir"] is None and not jax.distributed.is_initialized():
        for name, value in _cache_settings(None).items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()  # An earlier compilation would have found that there is none.


def _cache_settings(folder: str | None) -> dict[str, Any]:
    """JAX's options for a compilation cache in `folder`, or else in ours, less those in the environment."""
    settings: dict[str, Any] = {}
    if folder is None:
        settings = {
            "jax_compilation_cache_dir": os.fspath(local_root() / "compiled"),
            "jax_compilation_cache_max_size": _COMPILATION_CACHE_BYTES,
            "jax_persistent_cache_min_compile_time_secs": 0.2,
        }
    elif not is_local(folder):
        # JAX would hand XLA a subfolder for its autotuning on GPUs, and XLA cannot open a bucket.
        settings = {"jax_persistent_cache_enable_xla_caches": "none"}
    return {name: value for name, value in settings.items() if name.upper() not in os.environ}
