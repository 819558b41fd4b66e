"""Scoring a model on examples."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from medseg_jax.data.batch import IGNORED, Batch
from medseg_jax.data.preprocessing import Preprocessing
from medseg_jax.data.store import Example
from medseg_jax.data.volumes import name_of, subject_of, volumes_of
from medseg_jax.inference.predictor import Predictor, Request, collect, in_groups, request_for
from medseg_jax.metrics.scores import Score, measure, summarise_fully
from medseg_jax.models.extras import Remarks
from medseg_jax.models.model import Model
from medseg_jax.runtime import cluster
from medseg_jax.runtime.console import progress_bar
from medseg_jax.runtime.devices import wait_on_cpu
from medseg_jax.runtime.threads import PREFETCH_THREADS, hand_over, in_threads

RESOLUTIONS = ("image", "model")
_Launched = tuple[list[Request], list[jax.Array]]


class _Masks(NamedTuple):
    prediction: Bool[np.ndarray, "h w"]
    truth: Bool[np.ndarray, "h w"]
    spacing: tuple[float, ...] | None


def control_prompts(examples: Sequence[Example], seed: int) -> dict[str, list[str]]:
    """Prompts that say nothing about their image.

    Shuffling gives each image or volume another's prompt that is no wording of its own. Unless each can
    have one, it is left out.
    """
    volumes, rng = volumes_of([example.case for example in examples]), np.random.default_rng(seed)
    cases, controls = [examples[volume.start].case for volume in volumes], {"empty": [""] * len(examples)}
    cycle, distinct = rng.permutation(len(cases)), sorted({case.prompt for case in cases})
    donor, shuffled = dict(zip(cycle, np.roll(cycle, 1), strict=True)), []
    for index, (case, volume) in enumerate(zip(cases, volumes, strict=True)):
        own, prompt = set(map(str.casefold, case.prompts)), cases[donor[index]].prompt
        if prompt.casefold() in own:
            if not (others := [each for each in distinct if each.casefold() not in own]):
                return controls
            prompt = others[rng.integers(len(others))]
        shuffled += [prompt] * len(volume)
    return controls | {"shuffled": shuffled}


class Scoring:
    """A score for each flat image and each volume, for several lists of prompts. Each image is encoded once.

    Creating it starts this process's share of the forward passes, and threads measure the masks. Without a
    `tolerance`, no distances are measured.
    The devices run ahead of the measuring by a batch, or by `backlog_bytes` of logits.
    """

    def __init__(
        self,
        predictor: Predictor,
        examples: Sequence[Example],
        prompt_lists: Sequence[Sequence[str]],
        tolerance: float | None = None,
        resolution: str = "image",
        backlog_bytes: int = 0,
    ) -> None:
        self._predictor, self._examples = predictor, examples
        self._tolerance, self._resolution = tolerance, resolution
        model, self._prompts = predictor.model, list(zip(*prompt_lists, strict=True))
        # All prepare every prompt, so that all refuse a bad one, and pad the others alike.
        pairs = zip(examples, self._prompts, strict=True)
        model.prepare_prompts(p for example, own in pairs if model.reads_prompt(example.case) for p in own)
        self._volumes = cluster.own_share(volumes_of([example.case for example in examples]))
        self._lists, self._batch_size = len(prompt_lists), predictor.batch_size(len(examples))
        batch_bytes = 4 * self._lists * self._batch_size * math.prod(model.preprocessing.layout()["mask"][0])
        self._rows = hand_over(self._launch_all(), self._measure_all, max(backlog_bytes // batch_bytes, 1))

    def is_done(self) -> bool:
        """Whether this process has measured its share."""
        return self._rows.done()

    def scores(self) -> list[list[Score]]:
        """For each list of prompts. A collective: every process must call it."""
        rows = [row for share in cluster.gather(self._rows.result()) for row in share]
        return [[Score(*row[index]) for row in rows] for index in range(self._lists)]

    def _launch_all(self) -> Iterator[_Launched]:
        places = [(index, len(volume)) for volume in self._volumes for index in volume]
        with progress_bar() as bar:
            task = bar.add_task("Scoring", total=len(places), status="")
            groups = in_groups(places, self._batch_size)
            for group, batches in in_threads(self._fetch, groups, PREFETCH_THREADS):
                turns = self._predictor.launch(batches)
                yield group, turns
                wait_on_cpu(turns)
                bar.advance(task, len(group))

    def _fetch(self, places: Sequence[tuple[int, int]]) -> tuple[list[Request], list[Batch]]:
        group = []
        for index, slices in places:
            request = request_for(self._examples[index], self._prompts[index])
            target, truth = request.tag
            # Only what the measuring needs waits with the logits.
            group.append(
                request._replace(tag=(target if self._resolution == "model" else None, truth, slices))
            )
        batches = list(self._predictor.batches(group, self._batch_size))
        return [request._replace(inputs={}) for request in group], batches

    def _measure_all(self, launched: Iterator[_Launched]) -> list[list[tuple[Any, ...]]]:
        results = (result for group, turns in launched for result in collect(group, turns))
        compared: Iterator[Any] = in_threads(self._compare, results)
        rows, lengths = [], iter(map(len, self._volumes))
        for first in compared:
            # Volumes are measured here, one at a time, because each may take a gigabyte.
            rest = list(itertools.islice(compared, next(lengths) - 1))
            volumes = zip(first, *rest, strict=True)
            scores = [_measure(slices, self._tolerance) for slices in volumes] if rest else first
            rows.append([dataclasses.astuple(each) for each in scores])
        return rows

    def _compare(self, result: tuple[Request, Float[np.ndarray, "t y x"]]) -> Sequence[Score | _Masks]:
        (request, logits), preprocessing = result, self._predictor.model.preprocessing
        target, truth, slices = request.tag
        if self._resolution == "model":
            counted = target != IGNORED
            spacing = truth.spacing and _scaled(truth.spacing, truth.height, truth.width, preprocessing)
            masks = [_Masks((each > 0) & counted, (target > 0) & counted, spacing) for each in logits]
        else:
            whole, restored = truth.unpack(), self._predictor.restore(request, logits)
            masks = [_Masks(truth.counted(each > 0), whole, truth.spacing) for each in restored]
        return masks if slices > 1 else [_measure([each], self._tolerance) for each in masks]


def summarise_examples(examples: Sequence[Example], scores: Sequence[Score]) -> dict[str, Any]:
    """All the metrics of what a `Scoring` gave, with their intervals."""
    cases = [example.case for example in examples]
    return summarise_fully(scores, [subject_of(cases[volume.start]) for volume in volumes_of(cases)])


def rows_for_table(
    examples: Sequence[Example], scores: Sequence[Score], split_of: Callable[[Example], str]
) -> list[tuple[str, str, str, Score]]:
    """A name, a split and a prompt beside each score."""
    firsts = [examples[volume.start] for volume in volumes_of([example.case for example in examples])]
    return [
        (name_of(e.case), split_of(e), e.case.prompt, score) for e, score in zip(firsts, scores, strict=True)
    ]


def remarks_of(model: Model, examples: Sequence[Example]) -> list[str]:
    return model.remarks([example.case for example in examples]) if isinstance(model, Remarks) else []


def _measure(slices: Sequence[_Masks], tolerance: float | None) -> Score:
    predictions, truths, spacings = zip(*slices, strict=True)
    return measure(np.stack(predictions), np.stack(truths), spacings[0], tolerance)


def _scaled(
    spacing: tuple[float, ...], height: int, width: int, preprocessing: Preprocessing
) -> tuple[float, ...]:
    """The spacing of the model's pixels, of which the image may cover only some."""
    covered = preprocessing.target(np.ones((height, width), bool))
    rows, columns = (np.count_nonzero(covered.any(axis)) for axis in (1, 0))
    return (float(spacing[0] * height / rows), float(spacing[1] * width / columns), *spacing[2:])
