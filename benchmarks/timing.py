"""Timing rivals side by side."""

import statistics
import time

_BUDGET_SECONDS = 30


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def duration(seconds):
    return f"{seconds:.3f} s" if seconds >= 0.1 else f"{1e3 * seconds:.2f} ms"


def take_turns(candidates, rounds):
    """Each candidate's seconds in each round. They take turns, so that drift hits all alike."""
    seconds = {name: [timed(run)[0]] for name, run in candidates.items()}
    round_seconds = sum(times[0] for times in seconds.values())
    for _ in range((rounds or min(max(round(_BUDGET_SECONDS / round_seconds), 3), 15)) - 1):
        for name, run in candidates.items():
            seconds[name].append(timed(run)[0])
    return seconds


def print_table(seconds, notes):
    """Median times, and each candidate's ratio to the first: the median over rounds, and the range."""
    ours, width = next(iter(seconds.values())), max(map(len, seconds))
    for name, times in seconds.items():
        ratios = [theirs / mine for theirs, mine in zip(times, ours, strict=True)]
        spread = f"{statistics.median(ratios):5.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        if times is ours:
            spread = f"({duration(min(times))} to {duration(max(times))})"
        print(
            f"{name:<{width}}  {duration(statistics.median(times)):>9}  {spread:<24} {notes.get(name, '')}",
            flush=True,
        )
