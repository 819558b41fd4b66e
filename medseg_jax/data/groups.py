"""Which examples must stay on one side of a split."""

import collections
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from medseg_jax.data.checks.duplicates import is_blank, similar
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
    return (patient if isinstance(patient, Patient) else Patient(patient)).identity


def is_filler(example: Example) -> bool:
    """A blank slice of a patient's series, which another patient's may equal."""
    case, miniature = example.case, example.summary.miniature
    return bool(case.patient) and case.slice is None and miniature is not None and is_blank(miniature)


def comparable(examples: Sequence[Example]) -> list[int]:
    """The indices of those with a miniature that shows something."""
    miniatures = (example.summary.miniature for example in examples)
    return [index for index, each in enumerate(miniatures) if each is not None and not is_blank(each)]


def exact_links(examples: Sequence[Example]) -> Iterator[Link]:
    """A patient's examples, a volume's slices, and copies of a file or of its pixels."""
    firsts: dict[Hashable, int] = {}
    shown = set(comparable(examples))
    for index, example in enumerate(examples):
        case, (has_truth, miniature) = example.case, example.summary
        names: list[Hashable] = [] if is_filler(example) else [example.image_digest]
        if miniature is not None and index in shown:
            names.append(miniature.tobytes())
        strengths = (COPY, FIRM) if has_truth or case.slice is not None else (COPY,)
        keys = [(name, strength) for name in names for strength in strengths]
        for key in keys + ([(("patient", identity_of(example)), FIRM)] if case.patient else []):
            if (first := firsts.setdefault(key, index)) != index:
                yield Link(first, index, key[1])


def near_links(
    examples: Sequence[Example], known: Sequence[int], others: Sequence[int], **options: int
) -> Iterator[Link]:
    """Near-duplicates, as `data check` finds them, between two lists of `comparable` indices."""
    first, second = ([examples[index].summary.miniature for index in part] for part in (known, others))
    for a, b, similarity in similar(first, first if known is others else second, **options):  # type: ignore[arg-type]
        yield Link(known[a], others[b], min(similarity, COPY))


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
