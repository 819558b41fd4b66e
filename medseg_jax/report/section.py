"""The results on one set of images, ready to be shown."""

import base64
import dataclasses
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

from medseg_jax.data import overlays
from medseg_jax.data.outputs import without_folders
from medseg_jax.metrics.scores import UNITS, Score
from medseg_jax.report import charts

THUMBNAIL_PIXELS = 320
_CASES_PER_HEADING = 4


@dataclasses.dataclass(frozen=True)
class GalleryItem:
    """One case. `panels` has its images, by caption."""

    name: str
    prompt: str
    score: Score
    panels: dict[str, str]

    @property
    def shown_name(self) -> str:
        return without_folders(self.name)


@dataclasses.dataclass(frozen=True)
class Section:
    """`metrics` are as in `metrics.json`."""

    title: str
    metrics: Mapping[str, Any]
    histograms: dict[str, str] = dataclasses.field(default_factory=dict)
    gallery: dict[str, list[GalleryItem]] = dataclasses.field(default_factory=dict)

    def table(self) -> list[list[str]]:
        """A heading, then a row for each figure, with a column for each kind of prompt."""
        controls = self.metrics.get("controls", {})
        columns = {"As given" if controls else "Value": self.metrics}
        columns |= {f"{name.capitalize()} prompts": metrics for name, metrics in controls.items()}
        rows = [["Metric", *columns]]
        for key, (label, digits) in self._figures().items():
            if key in self.metrics:
                rows.append([label, *(_with_interval(metrics, key, digits) for metrics in columns.values())])
        return rows

    def extent(self) -> str:
        """What was scored, in a sentence."""
        size = "the model's" if self.metrics.get("resolution") == "model" else "its own"
        count, empty = self.metrics["n"], self.metrics["empty_masks"]
        return f"{count} image{'s' * (count != 1)}, each at {size} size; {empty} with an empty mask."

    def _figures(self) -> dict[str, tuple[str, int]]:
        figures = {
            "dice_pooled": ("Dice, pooled", 4),
            "dice_mean": ("Dice, per image", 4),
            "iou_pooled": ("IoU, pooled", 4),
            "iou_mean": ("IoU, per image", 4),
        }
        for unit in UNITS:
            figures[f"hd95_mean_{unit}"] = (f"HD95, mean, {unit}", 2)
            figures[f"hd95_median_{unit}"] = (f"HD95, median, {unit}", 2)
            figures[f"nsd_mean_{unit}"] = (f"NSD within {self.metrics.get('nsd_tolerance', 0):g} {unit}", 4)
        counts = {"missed": "Wholly missed", "empty_predictions": "Empty predictions"}
        return figures | {k: (label, 0) for k, label in (counts | {"false_alarms": "False alarms"}).items()}


def cases_to_show(scores: Sequence[Score]) -> dict[str, list[int]]:
    """Correctly empty cases score 1 and show nothing, so they appear only if there are no others."""
    visible = [i for i, score in enumerate(scores) if score.predicted or score.true]
    ranked = sorted(visible or range(len(scores)), key=lambda index: -scores[index].dice)
    count = _CASES_PER_HEADING
    if len(ranked) <= 3 * count:
        return {"Best to worst": ranked}
    middle = (len(ranked) - count) // 2
    return {"Best": ranked[:count], "Typical": ranked[middle : middle + count], "Worst": ranked[-count:]}


def draw_panels(
    image: Image.Image,
    prediction: Bool[np.ndarray, "_h _w"],
    truth: Bool[np.ndarray, "_h _w"],
    maps: Mapping[str, Float[np.ndarray, "_h _w"]],
) -> dict[str, str]:
    """Each map is scaled from its own lowest value to its highest."""
    panels = {"Image": image, "Prediction and truth": overlays.draw_overlay(image, prediction, truth)}
    for caption, values in maps.items():
        panels[caption] = overlays.draw_heat(image, (values - values.min()) / (np.ptp(values) or 1))
    return {caption: _jpeg(panel) for caption, panel in panels.items()}


def draw_histograms(scores: Sequence[Score]) -> dict[str, str]:
    found = {"Dice": charts.histogram("Dice", [score.dice for score in scores], 1)}
    for unit in UNITS:
        if distances := [score.hd95 or 0.0 for score in scores if score.unit == unit]:
            found[f"HD95 in {unit}"] = charts.histogram(f"HD95, {unit}", distances, max(distances) or 1)
    return {f"Distribution of {name} over the images": svg_uri(chart) for name, chart in found.items()}


def svg_uri(content: bytes) -> str:
    return _data_uri("image/svg+xml", content)


def _with_interval(metrics: Mapping[str, Any], key: str, digits: int) -> str:
    bounds = " to ".join(f"{bound:.{digits}f}" for bound in metrics["intervals"].get(key, ()))
    return f"{metrics[key]:.{digits}f}" + (f" ({bounds})" if bounds else "")


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _jpeg(image: Image.Image) -> str:
    content = io.BytesIO()
    # Through raw pixels, so that none of the file's metadata comes along.
    Image.frombytes("RGB", image.size, image.tobytes()).save(content, "JPEG", quality=90, subsampling=0)
    return _data_uri("image/jpeg", content.getvalue())
