"""Gathering results into one HTML file that needs no other."""

import base64
import dataclasses
import io
from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2
from etils import epath
from PIL import Image

from medseg_jax.data.images import read_image
from medseg_jax.data.store import Example
from medseg_jax.evaluator import first_prompts, predict_examples
from medseg_jax.files import write_atomically
from medseg_jax.metrics import Overlap, summarise
from medseg_jax.recipes import to_yaml
from medseg_jax.report import charts, overlays
from medseg_jax.segmenter import Segmenter
from medseg_jax.settings import Recipe
from medseg_jax.training.history import read_lines
from medseg_jax.training.run import Run

_CASES_PER_ROW = 4
_THUMBNAIL_PIXELS = 320


@dataclasses.dataclass(frozen=True)
class Picture:
    name: str
    prompt: str
    dice: float
    image: str
    overlay: str


@dataclasses.dataclass(frozen=True)
class Section:
    """The results on one set of examples. `controls` has the metrics with other prompts."""

    title: str
    metrics: dict[str, float]
    controls: Mapping[str, dict[str, float]]
    remarks: list[str]
    histogram: str
    gallery: dict[str, list[Picture]]


def describe_results(
    title: str,
    segmenter: Segmenter,
    examples: Sequence[Example],
    overlaps: Sequence[Overlap],
    controls: Mapping[str, dict[str, float]] | None = None,
) -> Section:
    """The few pictured cases are predicted again, so that scoring need not keep any masks."""
    rows = _cases_to_show(overlaps)
    indices = [index for row in rows.values() for index in row]
    chosen = [examples[index] for index in indices]
    prompts = first_prompts(chosen)
    results = predict_examples(segmenter, chosen, prompts, segmenter.batch_size(len(examples)))

    pictures = {}
    for index, example, prompt, (prediction, truth) in zip(indices, chosen, prompts, results, strict=True):
        image = overlays.thumbnail(read_image(example.case.image), _THUMBNAIL_PIXELS)
        overlay = overlays.draw_overlay(image, prediction, truth)
        pictures[index] = Picture(
            example.case.name, prompt, overlaps[index].dice, _jpeg(image), _jpeg(overlay)
        )
    histogram = _svg(charts.dice_histogram([overlap.dice for overlap in overlaps]))
    gallery = {heading: [pictures[index] for index in row] for heading, row in rows.items()}
    remarks = segmenter.model.remarks([example.case for example in examples])
    return Section(title, summarise(overlaps), controls or {}, remarks, histogram, gallery)


def write_report(
    path: epath.Path, title: str, recipe: Recipe, sections: Sequence[Section], run: Run | None = None
) -> None:
    curves = {}
    if run and (history := read_lines(run.history)):
        curves["Training loss by step"] = _svg(charts.loss_curve(history))
    if run and (validation := read_lines(run.validation)):
        curves["Validation Dice by epoch"] = _svg(charts.validation_curves(validation))
    legend = {"Correct": overlays.CORRECT, "Missed": overlays.MISSED, "Extra": overlays.EXTRA}

    source = (resources.files("medseg_jax.report") / "template.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = template.render(
        title=title, sections=sections, curves=curves, legend=legend, recipe=to_yaml(recipe)
    )
    write_atomically(path, page)


def _cases_to_show(overlaps: Sequence[Overlap]) -> dict[str, list[int]]:
    """Correctly empty cases score 1 and show nothing, so they appear only if there are no others."""
    visible = [i for i, overlap in enumerate(overlaps) if overlap.predicted or overlap.true]
    ranked = sorted(visible or range(len(overlaps)), key=lambda index: -overlaps[index].dice)
    count = _CASES_PER_ROW
    if len(ranked) <= 3 * count:
        return {"Best to worst": ranked}
    middle = (len(ranked) - count) // 2
    return {"Best": ranked[:count], "Typical": ranked[middle : middle + count], "Worst": ranked[-count:]}


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _svg(content: bytes) -> str:
    return _data_uri("image/svg+xml", content)


def _jpeg(image: Image.Image) -> str:
    content = io.BytesIO()
    # Through raw pixels, so that none of the file's metadata comes along.
    Image.frombytes("RGB", image.size, image.tobytes()).save(content, "JPEG", quality=90, subsampling=0)
    return _data_uri("image/jpeg", content.getvalue())
