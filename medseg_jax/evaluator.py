"""Scoring a model on examples, each at its own size."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool

from medseg_jax import cluster
from medseg_jax.console import track
from medseg_jax.data.store import Example, in_threads
from medseg_jax.metrics import Overlap
from medseg_jax.segmenter import Request, Segmenter


def first_prompts(examples: Sequence[Example]) -> list[str]:
    return [(example.case.prompts or ("",))[0] for example in examples]


def control_prompts(prompts: Sequence[str], seed: int) -> dict[str, list[str]]:
    """Prompts that say nothing about their image. Shuffling gives each image another image's prompt."""
    cycle = np.random.default_rng(seed).permutation(len(prompts))
    donor = dict(zip(cycle, np.roll(cycle, 1), strict=True))
    return {"empty": [""] * len(prompts), "shuffled": [prompts[donor[i]] for i in range(len(prompts))]}


def predict_examples(
    segmenter: Segmenter, examples: Sequence[Example], prompts: Sequence[str], batch_size: int
) -> Iterator[tuple[Bool[np.ndarray, "h w"], Bool[np.ndarray, "h w"]]]:
    """Each example's prediction and truth."""

    def to_request(index: int) -> Request:
        arrays, truth = examples[index].read()
        inputs = {name: array for name, array in arrays.items() if name != "mask"}
        return Request(inputs, [prompts[index]], truth.height, truth.width, truth)

    if not examples:
        return
    _announce(segmenter, examples, prompts)
    for request, (logits,) in segmenter.stream(in_threads(to_request, range(len(examples))), batch_size):
        yield logits > 0, request.tag.unpack()


def score(segmenter: Segmenter, examples: Sequence[Example], prompts: Sequence[str]) -> list[Overlap]:
    """Each process scores a share of the examples, and all get every result, in order."""
    # All announce every prompt, so that all refuse a bad one, and pad the others alike.
    _announce(segmenter, examples, prompts)
    own = [index for group in cluster.own_share(_volumes(examples)) for index in group]
    results = predict_examples(
        segmenter, [examples[i] for i in own], [prompts[i] for i in own], segmenter.batch_size(len(examples))
    )
    rows = [dataclasses.astuple(Overlap.of(*result)) for result in track(results, len(own), "Scoring")]
    return [Overlap(*row) for share in cluster.gather(rows) for row in share]


def _announce(segmenter: Segmenter, examples: Sequence[Example], prompts: Sequence[str]) -> None:
    model = segmenter.model
    model.expect(p for example, p in zip(examples, prompts, strict=True) if model.reads_prompt(example.case))


def _volumes(examples: Sequence[Example]) -> list[list[int]]:
    """The examples' indices, with a volume's slices together and each flat image alone."""

    def volume(index: int) -> object:
        case = examples[index].case
        return index if case.slice is None else case.image

    return [list(group) for _, group in itertools.groupby(range(len(examples)), volume)]
