"""The collectives of a compiled program."""

import collections
import math
import re

_COLLECTIVE = re.compile(r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\S*\(")
_ARRAY = re.compile(r"\w+\[([\d,]*)\]")


def collective_values(hlo: str) -> dict[str, int]:
    """How many values each kind of collective yields, counting those in a loop once."""
    counts: collections.Counter[str] = collections.Counter()
    for shapes, kind in _COLLECTIVE.findall(hlo):
        counts[kind] += sum(
            math.prod(map(int, re.findall(r"\d+", shape))) for shape in _ARRAY.findall(shapes)
        )
    return dict(counts)
