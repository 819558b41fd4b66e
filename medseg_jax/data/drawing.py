"""A seeded validation split, for the data sets that bring none."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

from medseg_jax.data.checks.duplicates import NEAR, obvious_twins
from medseg_jax.data.groups import (
    COPY,
    FIRM,
    Link,
    comparable,
    exact_links,
    groups_of,
    miniatures_of,
    near_links,
)
from medseg_jax.data.known_patients import Seen
from medseg_jax.data.memory import recognise
from medseg_jax.data.store import Example

# Where look-alikes chain so much together that no fair share is left, only closer ones count.
_STRENGTHS = (NEAR, 0.7, 0.85, COPY)


def rank(name: str, seed: int) -> bytes:
    """A place in a seeded order that does not depend on the order of rows."""
    return hashlib.sha256(f"{seed} {name}".encode()).digest()


def draw_validation(
    data_sets: Sequence[Sequence[Example]], fraction: float, seed: int, seen: Seen
) -> list[list[int]]:
    """For each data set, the indices of the training examples that validate instead."""
    draw = _Draw(data_sets, fraction, seed, seen)
    drawn: list[list[int]] = [[] for _ in data_sets]
    for index in sorted(draw.without_leaks() if draw.free else ()):
        data_set, place = draw.places[index]
        drawn[data_set].append(place)
    return drawn


class _Draw:
    """Its indices are those of `examples`: all the data sets' together, but for their test splits."""

    def __init__(
        self, data_sets: Sequence[Sequence[Example]], fraction: float, seed: int, seen: Seen
    ) -> None:
        self.places = [
            (k, i) for k, own in enumerate(data_sets) for i, e in enumerate(own) if e.case.split != "test"
        ]
        self.examples = [data_sets[k][i] for k, i in self.places]
        self._fraction, self._seed, self._seen = fraction, seed, seen
        self._given_val = {i for i, example in enumerate(self.examples) if example.case.split == "val"}
        settled = {self.places[index][0] for index in self._given_val}
        # Those that may be drawn, with their data sets.
        self.free = {i: k for i, (k, _) in enumerate(self.places) if fraction and k not in settled}
        self._sizes, self._targets = self._tally(self.free)

    def without_leaks(self) -> set[int]:
        examples, count = self.examples, len(self.examples)
        links, shown = list(exact_links(examples)), comparable(examples)
        trained, validated = (recognise(examples, self._seen, split) for split in ("train", "val"))
        barred = trained.any() | set(range(count)) - self.free.keys() - self._given_val
        plain = self._take(groups_of(count, links, FIRM), barred, validated.any())
        # A quick look finds most chains at once. Checking each outcome as `data check` would finds the rest.
        links += [
            Link(shown[a], shown[b], how) for a, b, how in obvious_twins(miniatures_of(examples, shown))
        ]
        for strength in _STRENGTHS:
            groups = groups_of(count, links, strength)
            while self._is_fair(held := self._take(groups, barred, validated.any()), plain):
                val = held | self._given_val
                links += near_links(
                    examples, [i for i in shown if i not in val], [i for i in shown if i in val]
                )
                before, groups = groups, groups_of(count, links, strength)
                if len(groups) == len(before):
                    return held
        return plain

    def _is_fair(self, held: set[int], plain: set[int]) -> bool:
        """Whether it neither starves nor swallows, beside the draw that heeds only firm links."""
        wanted, most = self._fraction * len(self.free), max(len(plain), len(self.free) / 2)
        return min(len(plain), wanted) / 2 <= len(held) <= most + wanted

    def _take(self, groups: list[list[int]], barred: set[int], preferred: set[int]) -> set[int]:
        """Whole groups, until each data set has given its share and a target. It keeps a target too."""
        sizes, targets = self._sizes, self._targets
        taken, taken_targets, held = Counter[int](), Counter[int](), set[int]()

        def order(group: list[int]) -> tuple[object, ...]:
            is_free = self._given_val.isdisjoint(group)
            return is_free, preferred.isdisjoint(group), self._excess(group), self._rank(group)

        for group in sorted(filter(barred.isdisjoint, groups), key=order):
            short = {k for k in sizes if taken[k] < self._fraction * sizes[k]}
            untargeted = targets.keys() - taken_targets.keys()
            is_bound = not self._given_val.isdisjoint(group)
            if not (is_bound or short or untargeted):
                break
            own, own_targets = self._tally(group)
            fills = any(k in short and not (taken[k] and self._excess(group)) for k in own)
            is_last = any(taken[k] + n == sizes[k] for k, n in own.items()) or any(
                taken_targets[k] + n == targets[k] for k, n in own_targets.items()
            )
            if is_bound or ((fills or untargeted & own_targets.keys()) and not is_last):
                taken, taken_targets = taken + own, taken_targets + own_targets
                held.update(index for index in group if index in self.free)
        # Empty masks alone would choose the model that predicts least.
        return held if taken_targets or self._given_val or not targets else set()

    def _excess(self, group: list[int]) -> int:
        """1 for a group far above a share, such as the patient "unknown", and 2 for most of a data set."""
        if len(group) == 1:
            return 0
        part = max((n / self._sizes[k] for k, n in self._tally(group)[0].items()), default=0)
        return (part > 2 * self._fraction) + (part > max(2 * self._fraction, 0.5))

    def _tally(self, indices: Iterable[int]) -> tuple[Counter[int], Counter[int]]:
        """By data set, how many are free, and how many of those have a target."""
        free = [index for index in indices if index in self.free]
        return Counter(self.free[i] for i in free), Counter(
            self.free[i] for i in free if self.examples[i].has_truth()
        )

    def _rank(self, group: list[int]) -> bytes:
        members = [self.examples[index] for index in group]
        patients = [example.case.patient for example in members if example.case.patient]
        return rank(min(patients or [example.image_digest for example in members]), self._seed)
