"""Decoding and encoding in threads, where Pillow, zlib and NumPy release the interpreter's lock."""

import collections
import functools
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from medseg_jax.errors import UserError

T = TypeVar("T")
U = TypeVar("U")
# For batches on their way to the devices, each of which holds device memory.
PREFETCH_THREADS = 2
_END = object()


def core_count() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(
    function: Callable[[T], U], items: Iterable[T], threads: int | None = None
) -> Generator[U, None, None]:
    """`map`, in order, with a bounded look-ahead. `items` is advanced in the caller's thread.

    By default there is a thread for each core.
    """
    threads = threads or min(core_count(), 16)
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


def hand_over(items: Iterable[T], consume: Callable[[Iterator[T]], U], backlog: int) -> Future[U]:
    """Advance `items` in this thread, for `consume` in another, which may fall behind by `backlog` items.

    It returns once all are handed over, or once `consume` has ended.
    """
    waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()
    room, thread = threading.Semaphore(backlog), ThreadPoolExecutor(1)

    def received() -> Iterator[T]:
        while (item := waiting.get()) is not _END:
            room.release()
            yield item

    outcome = thread.submit(consume, received())
    outcome.add_done_callback(lambda _: room.release())
    try:
        for item in items:
            room.acquire()
            if outcome.done():
                break
            waiting.put(item)
    finally:
        waiting.put(_END)
        thread.shutdown(wait=False)
    return outcome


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
