"""Decoding and encoding in threads, where Pillow, zlib and NumPy release the interpreter's lock."""

import collections
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from medseg_jax.errors import UserError

T = TypeVar("T")
U = TypeVar("U")


def in_threads(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map`, in order, with a bounded look-ahead. `items` is advanced in the caller's thread."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(cores or 1, 16)
    pool = ThreadPoolExecutor(threads)
    pending: collections.deque[Future[U]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def attempt(work: Callable[[], T]) -> T | UserError:
    """The result, or else the mistake as a value, so that one bad file does not end a job."""
    try:
        return work()
    except UserError as error:
        return UserError(str(error))  # Without the traceback, which would keep the file's pixels alive.


def once(work: Callable[[], T]) -> Callable[[], T]:
    """`work`, done by the first thread that asks. The others wait, and get its result or its mistake."""
    lock, outcome = threading.Lock(), functools.cache(lambda: attempt(work))

    def result() -> T:
        with lock:
            value = outcome()
        if isinstance(value, UserError):
            raise UserError(str(value))
        return value

    return result
