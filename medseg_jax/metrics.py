"""Dice and IoU, pooled over all pixels and averaged over images."""

import dataclasses
import statistics
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool


@dataclasses.dataclass(frozen=True)
class Overlap:
    """Pixel counts. An empty prediction of an empty mask scores 1."""

    both: int
    predicted: int
    true: int

    @classmethod
    def of(cls, prediction: Bool[np.ndarray, "h w"], truth: Bool[np.ndarray, "h w"]) -> "Overlap":
        return cls(*(int(np.count_nonzero(mask)) for mask in (prediction & truth, prediction, truth)))

    @property
    def dice(self) -> float:
        total = self.predicted + self.true
        return 2 * self.both / total if total else 1.0

    @property
    def iou(self) -> float:
        union = self.predicted + self.true - self.both
        return self.both / union if union else 1.0


def summarise(overlaps: Sequence[Overlap]) -> dict[str, float]:
    pooled = Overlap(*map(sum, zip(*map(dataclasses.astuple, overlaps), strict=True)))
    return {
        "n": len(overlaps),
        "dice_pooled": pooled.dice,
        "iou_pooled": pooled.iou,
        "dice_mean": statistics.fmean(overlap.dice for overlap in overlaps),
        "iou_mean": statistics.fmean(overlap.iou for overlap in overlaps),
        "empty_masks": sum(overlap.true == 0 for overlap in overlaps),
        "missed": sum(overlap.true > 0 and overlap.both == 0 for overlap in overlaps),
    }
