"""A seeded validation split, for the data sets that bring none."""

import collections
import hashlib
from collections.abc import Sequence

from medseg_jax.data.checks.duplicates import NEAR
from medseg_jax.data.groups import COPY, FIRM, comparable, exact_links, groups_of, near_links
from medseg_jax.data.memory import Seen, recognise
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

    def without_leaks(self) -> set[int]:
        examples, count = self.examples, len(self.examples)
        links, shown = list(exact_links(examples)), comparable(examples)
        trained, validated = (recognise(examples, self._seen, split) for split in ("train", "val"))
        barred = trained.any() | set(range(count)) - self.free.keys() - self._given_val
        plain = self._take(groups_of(count, links, FIRM), barred, validated.any())
        # Each image's likeliest twin finds most chains at once. Trying the outcome finds the rest.
        links += near_links(examples, shown, shown, shortlist=1)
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
        sizes, targets = self._tally(list(self.free))
        taken, taken_targets, held = collections.Counter[int](), collections.Counter[int](), set[int]()
        candidates = []
        for group in filter(barred.isdisjoint, groups):
            own, own_targets = self._tally(group)
            # A group far larger than the share, such as the patient "unknown", comes last.
            is_large = any(n > 2 * self._fraction * sizes[k] for k, n in own.items())
            is_most = any(n > sizes[k] / 2 for k, n in own.items())
            is_bound = not self._given_val.isdisjoint(group)
            order = (not is_bound, preferred.isdisjoint(group), is_most, is_large, self._rank(group))
            candidates.append((order, is_bound, is_large, own, own_targets, group))

        for _, is_bound, is_large, own, own_targets, group in sorted(candidates, key=lambda each: each[0]):
            is_needed = any(
                (taken[k] < self._fraction * sizes[k] and not (is_large and taken[k]))
                or (own_targets[k] and not taken_targets[k])
                for k in own
            )
            is_last = any(
                taken[k] + own[k] == sizes[k] or 0 < taken_targets[k] + own_targets[k] == targets[k]
                for k in own
            )
            if is_bound or (is_needed and not is_last):
                taken.update(own)
                taken_targets.update(own_targets)
                held.update(index for index in group if index in self.free)
        # Empty masks alone would choose the model that predicts least.
        return held if taken_targets.total() or self._given_val or not targets.total() else set()

    def _tally(self, indices: list[int]) -> tuple[collections.Counter[int], collections.Counter[int]]:
        """By data set, how many are free, and how many of those have a target."""
        free = [index for index in indices if index in self.free]
        with_truth = (index for index in free if self.examples[index].has_truth())
        return collections.Counter(map(self.free.__getitem__, free)), collections.Counter(
            map(self.free.__getitem__, with_truth)
        )

    def _rank(self, group: list[int]) -> bytes:
        members = [self.examples[index] for index in group]
        patients = [example.case.patient for example in members if example.case.patient]
        return rank(min(patients or [example.image_digest for example in members]), self._seed)
