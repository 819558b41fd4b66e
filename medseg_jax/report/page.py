"""The report on a model. Nothing here speaks to a job's other processes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from medseg_jax.config.recipes import to_yaml
from medseg_jax.config.settings import Recipe
from medseg_jax.data import overlays
from medseg_jax.data.store import Example
from medseg_jax.data.volumes import name_of, volumes_of
from medseg_jax.inference.predictor import Plane, Predictor, request_for
from medseg_jax.metrics.scores import Score
from medseg_jax.models.places import without_paths
from medseg_jax.report import charts
from medseg_jax.report.document import render
from medseg_jax.report.section import (
    THUMBNAIL_PIXELS,
    GalleryItem,
    Section,
    cases_to_show,
    draw_histograms,
    draw_panels,
    svg_uri,
)
from medseg_jax.runtime.threads import in_threads
from medseg_jax.storage.seals import renew_summary


def describe_results(
    title: str,
    metrics: Mapping[str, Any],
    predictor: Predictor,
    examples: Sequence[Example],
    results: Sequence[Score],
) -> Section:
    """The few pictured cases are predicted again, so that scoring need not keep any masks."""
    cases, rows = [example.case for example in examples], cases_to_show(results)
    volumes, indices = volumes_of(cases), [index for row in rows.values() for index in row]
    chosen = [examples[volumes[index][results[index].fullest]] for index in indices]
    preprocessing = predictor.model.preprocessing

    def illustrate(job: tuple[int, Example, tuple[Plane, dict[str, Plane]]]) -> GalleryItem:
        index, example, (logits, maps) = job
        image, case = overlays.thumbnail(example.picture(), THUMBNAIL_PIXELS), example.case

        def over_image(plane: Plane) -> Plane:
            resized = Image.fromarray(plane).resize(logits.shape[::-1], Image.Resampling.BILINEAR)
            return preprocessing.restore(np.asarray(resized), image.height, image.width)

        maps = {caption: over_image(plane) for caption, plane in maps.items()}
        panels = draw_panels(image, over_image(logits) > 0, example.read()[1].unpack(), maps)
        name = name_of(case) + ("" if case.slice is None else f", slice {case.slice}")
        return GalleryItem(name, case.prompt, results[index], panels)

    requests = (request_for(example, [example.case.prompt]) for example in chosen)
    # In batches like those of scoring, so that only the maps are compiled anew.
    explained = predictor.explain(requests, predictor.batch_size(len(examples)))
    # A slice's picture takes its whole volume to decode, so those go one at a time.
    each = in_threads if len(volumes) == len(cases) else map
    pictures = iter(each(illustrate, zip(indices, chosen, explained, strict=True)))
    gallery = {heading: [next(pictures) for _ in row] for heading, row in rows.items()}
    return Section(title, metrics, draw_histograms(results), gallery)


def evaluation_page(section: Section, recipe: Recipe) -> str:
    return render("Evaluation", [section], to_yaml(without_paths(recipe)), {})


def write_report(
    path: epath.Path,
    title: str,
    recipe: Recipe,
    sections: Sequence[Section],
    history: Sequence[Mapping[str, float]] = (),
    validations: Sequence[Mapping[str, float]] = (),
) -> None:
    curves = {}
    if history:
        curves["Training loss by step"] = svg_uri(charts.loss_curve(history))
    if validations:
        curves["Validation Dice by epoch"] = svg_uri(charts.validation_curves(validations))
    renew_summary(path, render(title, sections, to_yaml(without_paths(recipe)), curves).encode())
