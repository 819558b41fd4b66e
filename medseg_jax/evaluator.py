"""Scoring a model on examples."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from medseg_jax import cluster
from medseg_jax.console import progress_bar
from medseg_jax.data.case import Case
from medseg_jax.data.store import Example
from medseg_jax.data.threads import PREFETCH_THREADS, hand_over, in_threads
from medseg_jax.devices import wait_on_cpu
from medseg_jax.metrics import Score, measure, summarise_fully
from medseg_jax.models.protocol import Batch, Model, Preprocessing, stack
from medseg_jax.segmenter import Request, Segmenter, collect, in_groups
from medseg_jax.volumes import subject_of, volumes_of

RESOLUTIONS = ("image", "model")
_Launched = tuple[list[Request], list[jax.Array]]


class _Masks(NamedTuple):
    prediction: Bool[np.ndarray, "h w"]
    truth: Bool[np.ndarray, "h w"]
    spacing: tuple[float, ...] | None


def first_prompts(examples: Sequence[Example]) -> list[str]:
    return [example.case.prompt for example in examples]


def announce(model: Model, cases: Sequence[Case]) -> None:
    model.expect(prompt for case in cases if model.reads_prompt(case) for prompt in case.prompts)


def warm_up(model: Model, examples: Sequence[Example]) -> None:
    """Announce all their prompts, and load whatever frozen part a batch needs, so that its hash is known."""
    announce(model, [example.case for example in examples])
    model.batch(stack([examples[0].read()[0]]), first_prompts(examples[:1]))


def control_prompts(examples: Sequence[Example], seed: int) -> dict[str, list[str]]:
    """Prompts that say nothing about their image. Shuffling gives each image or volume another's prompt."""
    prompts, volumes = first_prompts(examples), volumes_of([example.case for example in examples])
    cycle = np.random.default_rng(seed).permutation(len(volumes))
    donor = dict(zip(cycle, np.roll(cycle, 1), strict=True))
    shuffled = [prompts[volumes[donor[i]].start] for i, volume in enumerate(volumes) for _ in volume]
    return {"empty": [""] * len(prompts), "shuffled": shuffled}


def score(
    segmenter: Segmenter,
    examples: Sequence[Example],
    prompts: Sequence[str],
    tolerance: float | None = None,
    resolution: str = "image",
) -> list[Score]:
    """A score for each flat image and each volume. Without a `tolerance`, no distances are measured.

    Each process scores a share, and all get every result, in order.
    """
    return score_each(segmenter, examples, [prompts], tolerance, resolution)[0]


def score_each(
    segmenter: Segmenter,
    examples: Sequence[Example],
    prompt_lists: Sequence[Sequence[str]],
    tolerance: float | None,
    resolution: str,
) -> list[list[Score]]:
    """As `score`, for several lists of prompts. Each image is encoded once for all."""
    return Scoring(segmenter, examples, prompt_lists, tolerance, resolution).scores()


class Scoring:
    """`score_each` in two parts. Creating it starts every forward pass, and threads measure the masks.

    The devices run ahead of the measuring by a batch, or by `backlog_bytes` of logits.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        examples: Sequence[Example],
        prompt_lists: Sequence[Sequence[str]],
        tolerance: float | None = None,
        resolution: str = "image",
        backlog_bytes: int = 0,
    ) -> None:
        self._segmenter, self._examples = segmenter, examples
        self._tolerance, self._resolution = tolerance, resolution
        model, self._prompts = segmenter.model, list(zip(*prompt_lists, strict=True))
        # All announce every prompt, so that all refuse a bad one, and pad the others alike.
        pairs = zip(examples, self._prompts, strict=True)
        model.expect(p for example, own in pairs if model.reads_prompt(example.case) for p in own)
        self._volumes = cluster.own_share(volumes_of([example.case for example in examples]))
        self._lists, self._batch_size = len(prompt_lists), segmenter.batch_size(len(examples))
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
                turns = self._segmenter.launch(batches)
                yield group, turns
                wait_on_cpu(turns)
                bar.advance(task, len(group))

    def _fetch(self, places: Sequence[tuple[int, int]]) -> tuple[list[Request], list[Batch]]:
        group = []
        for index, slices in places:
            arrays, truth = self._examples[index].read()
            inputs = {name: array for name, array in arrays.items() if name != "mask"}
            # Only what the measuring needs waits with the logits.
            target = arrays["mask"] if self._resolution == "model" else None
            group.append(
                Request(inputs, self._prompts[index], truth.height, truth.width, (target, truth, slices))
            )
        batches = list(self._segmenter.batches(group, self._batch_size))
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
        (request, logits), preprocessing = result, self._segmenter.model.preprocessing
        target, truth, slices = request.tag
        if self._resolution == "model":
            spacing = truth.spacing and _scaled(truth.spacing, truth.height, truth.width, preprocessing)
            masks = [_Masks(each > 0, target > 0, spacing) for each in logits]
        else:
            whole, restored = truth.unpack(), self._segmenter.restore(request, logits)
            masks = [_Masks(each > 0, whole, truth.spacing) for each in restored]
        return masks if slices > 1 else [_measure([each], self._tolerance) for each in masks]


def summarise_examples(examples: Sequence[Example], scores: Sequence[Score]) -> dict[str, Any]:
    """All the metrics of what `score` returned, with their intervals."""
    cases = [example.case for example in examples]
    return summarise_fully(scores, [subject_of(cases[volume.start]) for volume in volumes_of(cases)])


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
