"""The scores of one image or volume, and of many together. docs/metrics.md defines them."""

import dataclasses
import math
import statistics
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from medseg_jax.metrics import bootstrap
from medseg_jax.metrics.surfaces import surface_scores

UNITS = ("mm", "px")


@dataclasses.dataclass(frozen=True)
class Overlap:
    """Pixel counts. An empty prediction of an empty mask scores 1."""

    both: int
    predicted: int
    true: int

    @classmethod
    def of(cls, prediction: Bool[np.ndarray, "*shape"], truth: Bool[np.ndarray, "*shape"]) -> "Overlap":
        return cls(*(int(np.count_nonzero(mask)) for mask in (prediction & truth, prediction, truth)))

    @property
    def dice(self) -> float:
        total = self.predicted + self.true
        return 2 * self.both / total if total else 1.0

    @property
    def iou(self) -> float:
        union = self.predicted + self.true - self.both
        return self.both / union if union else 1.0


@dataclasses.dataclass(frozen=True)
class Score(Overlap):
    """Distances are None where the truth is empty, or where they were not asked for.

    In a volume, `fullest` is the slice with the most true or predicted pixels.
    """

    hd95: float | None = None
    nsd: float | None = None
    unit: str | None = None
    tolerance: float | None = None
    fullest: int = 0


def measure(
    prediction: Bool[np.ndarray, "slices h w"],
    truth: Bool[np.ndarray, "slices h w"],
    spacing: Sequence[float] | None = None,
    tolerance: float | None = None,
) -> Score:
    """A flat image is one slice. `spacing` is between rows, columns and slices.

    Without a `tolerance`, no distances are measured.
    """
    counts, is_flat = Overlap.of(prediction, truth), len(truth) == 1
    areas = [0] if is_flat else [np.count_nonzero(p | t) for p, t in zip(prediction, truth, strict=True)]
    score = Score(
        counts.both, counts.predicted, counts.true, tolerance=tolerance, fullest=int(np.argmax(areas))
    )
    if tolerance is None or not counts.true:
        return score
    steps = spacing or (1.0, 1.0, 1.0)
    if is_flat:
        hd95, nsd = surface_scores(prediction[0], truth[0], steps[:2], tolerance)
    else:
        hd95, nsd = surface_scores(prediction, truth, (steps[2], *steps[:2]), tolerance)
    return dataclasses.replace(score, hd95=hd95, nsd=nsd, unit="mm" if spacing else "px")


def summarise(overlaps: Sequence[Overlap]) -> dict[str, float]:
    pooled = Overlap(*map(sum, zip(*((o.both, o.predicted, o.true) for o in overlaps), strict=True)))
    return {
        "n": len(overlaps),
        "dice_pooled": pooled.dice,
        "iou_pooled": pooled.iou,
        "dice_mean": statistics.fmean(overlap.dice for overlap in overlaps),
        "iou_mean": statistics.fmean(overlap.iou for overlap in overlaps),
        "empty_masks": sum(overlap.true == 0 for overlap in overlaps),
        "empty_predictions": sum(overlap.predicted == 0 for overlap in overlaps),
        "false_alarms": sum(overlap.true == 0 and overlap.predicted > 0 for overlap in overlaps),
        "missed": sum(overlap.true > 0 and overlap.both == 0 for overlap in overlaps),
    }


def summarise_fully(scores: Sequence[Score], groups: Sequence[Hashable]) -> dict[str, Any]:
    """With distances, apart for each unit, and intervals from resampling `groups`, such as patients."""
    metrics: dict[str, Any] = summarise(scores)
    # Each figure is a ratio of two sums over the images. These are the terms, and the value of 0 / 0.
    ratios: dict[str, bootstrap.Ratio] = {
        "dice_pooled": ([(2 * s.both, s.predicted + s.true) for s in scores], 1.0),
        "iou_pooled": ([(s.both, s.predicted + s.true - s.both) for s in scores], 1.0),
        "dice_mean": ([(s.dice, 1) for s in scores], math.nan),
        "iou_mean": ([(s.iou, 1) for s in scores], math.nan),
    }
    if scores[0].tolerance is not None:
        metrics["nsd_tolerance"] = scores[0].tolerance
    for unit in UNITS:
        if not (measured := [score for score in scores if score.unit == unit]):
            continue
        metrics[f"measured_{unit}"] = len(measured)
        metrics[f"hd95_median_{unit}"] = statistics.median(score.hd95 or 0.0 for score in measured)
        for name in ("hd95", "nsd"):
            metrics[f"{name}_mean_{unit}"] = statistics.fmean(getattr(score, name) for score in measured)
            terms = [(getattr(s, name), 1) if s.unit == unit else (0, 0) for s in scores]
            ratios[f"{name}_mean_{unit}"] = (terms, math.nan)
    return metrics | bootstrap.intervals(ratios, groups)
