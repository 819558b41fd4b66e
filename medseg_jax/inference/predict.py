"""`medseg predict`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from medseg_jax.config.recipes import refuse_unused, settings_of
from medseg_jax.config.roles import Occasion
from medseg_jax.data.case import Case, Sample
from medseg_jax.data.formats.images import is_volume, stem_of
from medseg_jax.data.layouts.folders import attribution_of
from medseg_jax.data.lookup import ImageFinder
from medseg_jax.data.outputs import OVERLAY_PIXELS, clean_prompts, list_images
from medseg_jax.data.overlays import draw_overlay, thumbnail
from medseg_jax.data.prompt_table import prompts_from_table
from medseg_jax.data.result_folder import MAIN, PROBABILITIES, ResultFolder, without_results
from medseg_jax.errors import UserError
from medseg_jax.inference.loading import load
from medseg_jax.inference.predictor import Request
from medseg_jax.inference.segmenter import Segmenter, to_probabilities
from medseg_jax.inference.writer import Outcome, Result, ResultWriter
from medseg_jax.storage.files import PathLike, absolute
from medseg_jax.storage.seals import Origin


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
    out, finder = absolute(destination), ImageFinder()
    images, texts = without_results(list_images(inputs), out), clean_prompts(texts)
    prompts = prompts_from_table(absolute(table), images) if table else {}
    segmenter = load(run, overrides)
    refuse_unused(overrides, _settings_read(segmenter, has_prompts=bool(texts or table)), "this prediction")
    predictor = segmenter.predictor
    # A prompt that is given wins over a ready-made map.
    maps = {p: None if texts or table or is_volume(p) else attribution_of(p, finder) for p in images}
    cases = [Case(stem_of(p), p, (), attribution=maps[p], window=segmenter.window) for p in images]
    if not table:
        prompts = {c.image: texts or [segmenter.default_prompt(c)] for c in cases}

    folder = ResultFolder(out, cases, prompts, spell_prompts=not table, job=_job_of(segmenter))
    folder.require_room(MAIN, *[PROBABILITIES] * probabilities)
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
            layers = {MAIN: logits > 0} | ({PROBABILITIES: to_probabilities(logits)} if probabilities else {})
            results[prompt] = Result(layers, functools.partial(draw_overlay, preview, layers[MAIN]))
        return case, results

    writer = ResultWriter(cases, folder)
    answers = predictor.stream(writer.read(to_request), predictor.batch_size(len(writer.cases)))
    return writer.write(answers, render, "Predicting")


def _settings_read(segmenter: Segmenter, has_prompts: bool) -> list[str]:
    """Only attribution maps draw noise, and only gradients are rematerialised."""
    recipe = segmenter.recipe
    keys = [key for key in settings_of(recipe) if key.startswith("model.") and key != "model.remat"]
    model = [key for key in keys if recipe.role_of(key).may_change(Occasion.LOAD)]
    optional = {"data.text": not has_prompts, "seed": "model.attribution" in model}
    usual = ["data.window", "train.batch_size", "train.micro_batch_size"]
    return [*usual, *(key for key, is_read in optional.items() if is_read), *model]


def _job_of(segmenter: Segmenter) -> Origin:
    """The model is known by its content: a copy is the same one, and a run that has trained on is not."""
    recipe = segmenter.recipe
    settings = {
        key: value
        for key, value in settings_of(recipe).items()
        if key.startswith(("model.", "seed")) and recipe.role_of(key).shapes_result
    }
    tuned = [(folder.text, folder.further) for folder in recipe.data.folders if folder.further]
    return Origin.of("predict", segmenter.digest, sorted(settings.items()), tuned, segmenter.window)
