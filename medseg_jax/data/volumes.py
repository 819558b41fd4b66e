"""What gets one score: a flat image, or all the slices of a volume."""

import itertools
from collections.abc import Hashable, Sequence

from medseg_jax.data.case import Case


def volumes_of(cases: Sequence[Case]) -> list[range]:
    """Stretches of `cases`, with a volume's slices together and each flat image alone."""

    def continues(earlier: Case, case: Case) -> bool:
        if earlier.slice is None or case.slice is None:
            return False
        return earlier.image == case.image and earlier.slice < case.slice

    starts = [i for i, case in enumerate(cases) if not i or not continues(cases[i - 1], case)]
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, len(cases)])]


def middles_of(cases: Sequence[Case]) -> list[int]:
    """The index of each flat image, and of the slice by which each volume is compared with others."""
    return [volume[(len(volume) - 1) // 2] for volume in volumes_of(cases)]


def name_of(case: Case) -> str:
    """A slice goes by its volume's name."""
    return case.name if case.slice is None else case.name.removesuffix(f"#{case.slice}")


def subject_of(case: Case) -> Hashable:
    """Scores with one subject are not independent. It may be a patient, so it is never to be written."""
    return case.patient or case.image
