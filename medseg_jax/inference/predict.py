"""`medseg predict`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from medseg_jax.data.case import Case, Sample
from medseg_jax.data.formats.images import is_volume, stem_of
from medseg_jax.data.layouts.folders import attribution_of
from medseg_jax.data.lookup import ImageFinder
from medseg_jax.data.outputs import (
    OVERLAY_PIXELS,
    clean_prompts,
    list_images,
    output_names,
    refuse_to_overwrite,
    result_files,
)
from medseg_jax.data.overlays import draw_overlay, thumbnail
from medseg_jax.data.prompt_table import prompts_from_table
from medseg_jax.errors import UserError
from medseg_jax.inference.loading import load
from medseg_jax.inference.predictor import Request
from medseg_jax.inference.segmenter import to_probabilities
from medseg_jax.inference.writer import Outcome, Result, ResultWriter
from medseg_jax.storage.files import PathLike, absolute


def predict(
    run: PathLike,
    inputs: Sequence[str],
    texts: Sequence[str],
    table: str | None,
    destination: PathLike,
    probabilities: bool,
    overrides: Mapping[str, Any],
) -> Outcome:
    """Write a mask for each image and prompt. An unreadable image is reported, and the rest go on."""
    if texts and table:
        raise UserError("Give either --text or --prompts, not both.")
    images, out, finder = list_images(inputs), absolute(destination), ImageFinder()
    texts = clean_prompts(texts)
    prompts = prompts_from_table(absolute(table), images) if table else {}
    segmenter = load(run, overrides)
    predictor = segmenter.predictor
    # A prompt that is given wins over a ready-made map.
    maps = {p: None if texts or table or is_volume(p) else attribution_of(p, finder) for p in images}
    cases = [Case(stem_of(p), p, (), attribution=maps[p], window=segmenter.window) for p in images]
    if not table:
        prompts = {c.image: texts or [segmenter.default_prompt(c)] for c in cases}

    names = output_names(prompts)
    refuse_to_overwrite(result_files(out, ["", "probabilities"] if probabilities else [""], names), images)
    segmenter.model.prepare_prompts(
        p for case in cases if segmenter.model.reads_prompt(case) for p in prompts[case.image]
    )

    def to_request(case: Case, sample: Sample) -> Request:
        image = sample.picture.image
        tag = case, thumbnail(image, OVERLAY_PIXELS)
        return predictor.request(image, prompts[case.image], tag, sample.attribution)

    def render(answer: tuple[Request, np.ndarray]) -> tuple[Case, dict[str, Result]]:
        (case, preview), results = answer[0].tag, {}
        for prompt, logits in zip(answer[0].prompts, predictor.restore(*answer), strict=True):
            layers = {"": logits > 0} | ({"probabilities": to_probabilities(logits)} if probabilities else {})
            results[prompt] = Result(layers, functools.partial(draw_overlay, preview, layers[""]))
        return case, results

    writer = ResultWriter(cases, out, names)
    answers = predictor.stream(writer.read(to_request), predictor.batch_size(len(writer.cases)))
    return writer.write(answers, render, "Predicting")
