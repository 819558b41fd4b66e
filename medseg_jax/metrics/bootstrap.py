"""Percentile bootstrap intervals for ratios of sums."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

_RESAMPLES, _SEED, _CONFIDENCE = 2000, 0, 0.95
# Each item's terms of the numerator and the denominator, and what 0 / 0 counts as. NaN leaves it out.
Ratio = tuple[Sequence[tuple[float, float]], float]


def intervals(ratios: Mapping[str, Ratio], groups: Sequence[Hashable]) -> dict[str, Any]:
    """`intervals` by name, and `bootstrap`, which says how they were drawn. A group's items go together.

    A ratio that rests on fewer than two groups has no interval.
    """
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    count = len(numbers)
    sums = np.zeros((count, 2 * len(ratios)))
    np.add.at(sums, [numbers[group] for group in groups], np.hstack([terms for terms, _ in ratios.values()]))
    # In an order of their own, so that neither the files' names nor their order changes an interval.
    sums = sums[np.lexsort(sums.T)]

    rng = np.random.default_rng(_SEED)
    draws = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    totals = np.array([np.einsum("g,gk->k", times.astype(float), sums) for times in draws])
    found = {}
    for index, (name, (_, undefined)) in enumerate(ratios.items()):
        above, below = totals[:, 2 * index], totals[:, 2 * index + 1]
        if (np.count_nonzero(sums[:, 2 * index + 1]) if np.isnan(undefined) else count) > 1:
            values = np.divide(above, below, out=np.full(_RESAMPLES, undefined), where=below > 0)
            found[name] = np.nanquantile(values, [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2]).tolist()
    method = {"confidence": _CONFIDENCE, "resamples": _RESAMPLES, "seed": _SEED, "groups": count}
    return {"intervals": found, "bootstrap": method}
