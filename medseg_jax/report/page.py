"""The report on a model. Nothing here speaks to a job's other processes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jaxtyping import Float
from PIL import Image

from medseg_jax import devices
from medseg_jax.data.store import Example
from medseg_jax.data.threads import in_threads
from medseg_jax.evaluator import first_prompts, summarise_examples
from medseg_jax.metrics import Score
from medseg_jax.models.protocol import stack
from medseg_jax.recipes import to_yaml
from medseg_jax.report import charts, overlays
from medseg_jax.report.document import write_document
from medseg_jax.report.section import (
    THUMBNAIL_PIXELS,
    Picture,
    Section,
    cases_to_show,
    draw_histograms,
    draw_panels,
    svg_uri,
)
from medseg_jax.segmenter import Segmenter
from medseg_jax.settings import Recipe
from medseg_jax.training.history import read_lines
from medseg_jax.training.run import Run
from medseg_jax.volumes import name_of, volumes_of

__all__ = ["Section", "describe_results", "write_report"]
Plane = Float[np.ndarray, "_h _w"]


def describe_results(
    title: str,
    segmenter: Segmenter,
    examples: Sequence[Example],
    results: Sequence[Score],
    controls: Mapping[str, dict[str, Any]] | None = None,
) -> Section:
    """The few pictured cases are predicted again, so that scoring need not keep any masks."""
    cases, rows = [example.case for example in examples], cases_to_show(results)
    volumes, indices = volumes_of(cases), [index for row in rows.values() for index in row]
    chosen = [examples[volumes[index][results[index].fullest]] for index in indices]
    preprocessing = segmenter.model.preprocessing

    def draw(job: tuple[int, Example, tuple[Plane, dict[str, Plane]]]) -> Picture:
        index, example, (logits, maps) = job
        image, case = overlays.thumbnail(example.picture(), THUMBNAIL_PIXELS), example.case

        def over_image(plane: Plane) -> Plane:
            resized = Image.fromarray(plane).resize(logits.shape[::-1], Image.Resampling.BILINEAR)
            return preprocessing.restore(np.asarray(resized), image.height, image.width)

        maps = {caption: over_image(plane) for caption, plane in maps.items()}
        panels = draw_panels(image, over_image(logits) > 0, example.read()[1].unpack(), maps)
        name = name_of(case) + ("" if case.slice is None else f", slice {case.slice}")
        return Picture(name, first_prompts([example])[0], results[index], panels)

    explained = _explain(segmenter, chosen, segmenter.batch_size(len(examples)))
    # A slice's picture takes its whole volume to decode, so those go one at a time.
    each = in_threads if len(volumes) == len(cases) else map
    pictures = iter(each(draw, zip(indices, chosen, explained, strict=True)))
    gallery = {heading: [next(pictures) for _ in row] for heading, row in rows.items()}
    metrics, remarks = summarise_examples(examples, results), segmenter.model.remarks(cases)
    return Section(title, metrics, controls or {}, remarks, draw_histograms(results), gallery)


def write_report(
    path: epath.Path, title: str, recipe: Recipe, sections: Sequence[Section], run: Run | None = None
) -> None:
    curves = {}
    if run and (history := read_lines(run.history)):
        curves["Training loss by step"] = svg_uri(charts.loss_curve(history))
    if run and (validation := read_lines(run.validation)):
        curves["Validation Dice by epoch"] = svg_uri(charts.validation_curves(validation))
    write_document(path, title, sections, to_yaml(recipe), curves)


def _explain(
    segmenter: Segmenter, examples: Sequence[Example], batch_size: int
) -> Iterator[tuple[Plane, dict[str, Plane]]]:
    """Each example's logits and maps. In batches like those of scoring, only `explain` is compiled anew."""
    model, variables = segmenter.model, segmenter.variables
    explain = devices.jit_on(segmenter.mesh, model.dtype, model.explain)
    for start in range(0, len(examples), batch_size):
        group = list(examples[start : start + batch_size])
        padded = group + group[-1:] * (batch_size - len(group))
        inputs = stack([{k: v for k, v in example.read()[0].items() if k != "mask"} for example in padded])
        batch = devices.split_batch(model.batch(inputs, first_prompts(padded)), segmenter.mesh)
        features = segmenter.encode(variables, batch)
        logits = segmenter.decode(variables, features, batch)
        logits, maps = jax.device_get((logits, explain(variables, features, batch, logits)))
        for row in range(len(group)):
            yield logits[row], {caption: planes[row].astype(np.float32) for caption, planes in maps.items()}
