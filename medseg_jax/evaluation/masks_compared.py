"""Reading each prediction beside its mask, and measuring the two."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from etils import epath
from jaxtyping import Bool

from medseg_jax.data.formats.images import Spacing, is_volume
from medseg_jax.data.formats.masks import Labels
from medseg_jax.data.label_rules import label_problems
from medseg_jax.errors import UserError
from medseg_jax.evaluation.pairing import Files
from medseg_jax.evaluation.predictions import Correction, Reading, read_prediction, settle
from medseg_jax.evaluation.truths import (
    ListedMask,
    Truth,
    layers_of,
    require_one_size,
)
from medseg_jax.metrics.scores import Score, measure
from medseg_jax.runtime.console import track
from medseg_jax.runtime.threads import in_threads

T = TypeVar("T")
Pair = tuple[Truth, Files | ListedMask | None]


class Compared(NamedTuple):
    prediction: Bool[np.ndarray, "slices h w"]
    truth: Bool[np.ndarray, "slices h w"]
    spacing: Spacing | None
    labels: Labels | None
    readings: list[Reading]


@dataclasses.dataclass(frozen=True)
class PairReader:
    """`label` is the predictions' own, and `corrections` say which of them are not what they look."""

    label: str | None
    ignore: str | None
    corrections: Mapping[epath.Path, Correction]

    def __call__(self, pair: Pair) -> Compared:
        truth, files = pair
        (mask, ignored, labels), spacing = truth.read()
        prediction, readings, is_own = np.zeros_like(mask), [], self.label is not None
        for layer in [] if files is None else layers_of(files, truth.source):
            require_one_size(layer.path, layer.values, truth.source, mask)
            correction = self.corrections.get(layer.path)
            part, reading = read_prediction(layer, self.label or truth.label, self.ignore, is_own, correction)
            prediction |= part
            readings.append(reading)
        if ignored is not None:
            prediction &= ~ignored
        return Compared(prediction, mask, spacing, labels, readings)


def measure_all(
    pairs: Sequence[Pair], reader: PairReader, tolerance: float
) -> tuple[list[Score], PairReader, list[str]]:
    """The scores, the reader that gave them in the end, and remarks."""

    def compare(pair: Pair) -> tuple[Score, Labels | None, list[Reading]]:
        prediction, truth, spacing, labels, readings = reader(pair)
        return measure(prediction, truth, spacing, tolerance), labels, readings

    results, labels, readings = zip(*track(_each(compare, pairs), len(pairs), "Scoring"), strict=True)
    for problem in label_problems(zip(labels, (truth.prompt for truth, _ in pairs), strict=True)):
        raise UserError(problem)
    every = [reading for parts in readings for reading in parts]
    corrections, remarks = settle(every, list(filter(None, labels)), reader.label is not None)
    reader = dataclasses.replace(reader, corrections=corrections)
    again = [index for index, parts in enumerate(readings) if any(each.path in corrections for each in parts)]
    corrected = dict(zip(again, _each(compare, [pairs[index] for index in again]), strict=True))
    return [corrected[i][0] if i in corrected else each for i, each in enumerate(results)], reader, remarks


def _each(function: Callable[[Pair], T], pairs: Sequence[Pair]) -> Iterator[T]:
    """Volumes go one at a time, because each may take a gigabyte."""
    has_volumes = any(is_volume(truth.source) for truth, _ in pairs)
    return map(function, pairs) if has_volumes else in_threads(function, pairs)
