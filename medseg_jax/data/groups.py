"""Which examples must stay on one side of a split."""

import collections
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from medseg_jax.data.checks.duplicates import Miniature, similar
from medseg_jax.data.patients import Patient
from medseg_jax.data.store import Example

# The strength of a link that is never given up, and that of two copies without a target, which may be a
# placeholder that many patients share. A weaker link's strength is its similarity.
FIRM, COPY = math.inf, 1.0


class Link(NamedTuple):
    """Between two indices of examples."""

    first: int
    second: int
    strength: float


def identity_of(example: Example) -> str | None:
    """Of its patient, alike in every data set. It must reach no output."""
    if not (patient := example.case.patient):
        return None
    return Patient(patient).identity


def is_filler(example: Example) -> bool:
    """A blank slice of a patient's series, which another patient's may equal."""
    return example.summary.is_blank and bool(example.case.patient) and example.case.slice is None


def comparable(examples: Sequence[Example]) -> list[int]:
    """The indices of those that have a miniature."""
    return [index for index, example in enumerate(examples) if example.summary.miniature is not None]


def miniatures_of(examples: Sequence[Example], indices: Iterable[int]) -> list[Miniature]:
    return [each for index in indices if (each := examples[index].summary.miniature) is not None]


def exact_links(examples: Sequence[Example]) -> Iterator[Link]:
    """A patient's examples, a volume's slices, and copies of a file or of its pixels."""
    firsts: dict[Hashable, int] = {}
    for index, example in enumerate(examples):
        case, (has_truth, _, miniature) = example.case, example.summary
        names: list[Hashable] = [] if is_filler(example) else [example.image_digest]
        if miniature is not None:
            names.append(miniature.tobytes())
        strengths = (COPY, FIRM) if has_truth or case.slice is not None else (COPY,)
        keys = [(name, strength) for name in names for strength in strengths]
        for key in keys + ([(("patient", identity_of(example)), FIRM)] if case.patient else []):
            if (first := firsts.setdefault(key, index)) != index:
                yield Link(first, index, key[1])


def near_links(examples: Sequence[Example], known: Sequence[int], others: Sequence[int]) -> Iterator[Link]:
    """Near-duplicates, as `data check` finds them, between two lists of `comparable` indices."""
    for first, second, similarity in similar(miniatures_of(examples, known), miniatures_of(examples, others)):
        yield Link(known[first], others[second], similarity)


def groups_of(count: int, links: Iterable[Link], strength: float) -> list[list[int]]:
    """The indices below `count` that links of at least this `strength` connect."""
    parents = list(range(count))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for link in links:
        if link.strength >= strength:
            parents[root(link.second)] = root(link.first)
    groups = collections.defaultdict(list)
    for index in range(count):
        groups[root(index)].append(index)
    return list(groups.values())
