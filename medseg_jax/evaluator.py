"""Scoring a model on examples, each at its own size."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool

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

    model = segmenter.model
    model.expect(p for example, p in zip(examples, prompts, strict=True) if model.reads_prompt(example.case))
    for request, (logits,) in segmenter.stream(in_threads(to_request, range(len(examples))), batch_size):
        yield logits > 0, request.tag.unpack()


def score(segmenter: Segmenter, examples: Sequence[Example], prompts: Sequence[str]) -> list[Overlap]:
    results = predict_examples(segmenter, examples, prompts, segmenter.batch_size(len(examples)))
    return [Overlap.of(*result) for result in track(results, len(examples), "Scoring")]
