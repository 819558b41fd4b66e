"""Timing rivals side by side."""

import statistics
import time
from collections.abc import Callable, Mapping


def compare(
    candidates: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = 1
) -> dict[str, float]:
    """Run the candidates in turn, so that drift hits all alike, and print how each compares with the first.

    Each must return only once its work is done. Returns the median seconds by name.
    """
    seconds: dict[str, list[float]] = {name: [] for name in candidates}
    for index in range(warm_up + rounds):
        for name, run in candidates.items():
            start = time.perf_counter()
            run()
            if index >= warm_up:
                seconds[name].append(time.perf_counter() - start)

    ours, width = next(iter(seconds.values())), max(map(len, seconds))
    for name, times in seconds.items():
        ratios = [theirs / mine for theirs, mine in zip(times, ours, strict=True)]
        ratio = f"{statistics.median(ratios):5.2f}× ours ({min(ratios):.2f} to {max(ratios):.2f})"
        print(
            f"{name:<{width}}  {statistics.median(times):7.3f} s  {'' if times is ours else ratio}",
            flush=True,
        )
    return {name: statistics.median(times) for name, times in seconds.items()}
