import numpy as np
import pytest
import torch
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_iou, compute_surface_dice
from scipy import ndimage

from medseg_jax.metrics import surfaces
from medseg_jax.metrics.scores import Overlap, measure, summarise


def blobs(rng, shape):
    """Anything from noise to a few smooth shapes, which may touch the edge."""
    field = ndimage.gaussian_filter(rng.standard_normal(shape), rng.uniform(0, 4))
    return field > np.quantile(field, rng.uniform(0.5, 0.99))


@pytest.mark.parametrize("pixels_per_point", [0, 10**9], ids=["tree", "transform"])
@pytest.mark.parametrize(
    ("shape", "spacing"), [((1, 47, 64), None), ((1, 64, 47), (0.3, 1.1)), ((11, 24, 30), (0.7, 0.9, 3.1))]
)
def test_scores_match_monai_on_random_masks(shape, spacing, pixels_per_point, monkeypatch):
    monkeypatch.setattr(surfaces, "_PIXELS_PER_POINT", pixels_per_point)
    rng = np.random.default_rng(0)
    per_axis = spacing if shape[0] == 1 else (spacing[2], spacing[0], spacing[1])
    for _ in range(12):
        prediction, truth, tolerance = blobs(rng, shape), blobs(rng, shape), float(rng.integers(1, 5))
        score = measure(prediction, truth, spacing, tolerance)
        pair = [torch.tensor(mask.squeeze())[None, None] for mask in (prediction, truth)]
        options = {"include_background": True, "spacing": per_axis}
        expected = [
            compute_dice(*pair),
            compute_iou(*pair),
            compute_hausdorff_distance(*pair, percentile=95, **options),
            compute_surface_dice(*pair, [tolerance], **options),
        ]
        found = [score.dice, score.iou, score.hd95, score.nsd]
        assert found == pytest.approx([value.item() for value in expected], rel=1e-5)


def test_pooled_and_mean_scores_match_monai():
    rng = np.random.default_rng(0)
    predictions, truths = rng.random((2, 6, 1, 12, 12)) > rng.random((2, 6, 1, 1, 1))
    predictions[:2], truths[1:3] = False, False
    metrics = summarise([Overlap.of(*pair) for pair in zip(predictions, truths, strict=True)])
    for name, compute in (("dice", compute_dice), ("iou", compute_iou)):
        tensors = [torch.tensor(masks) for masks in (predictions, truths)]
        assert metrics[f"{name}_mean"] == pytest.approx(compute(*tensors, ignore_empty=False).mean().item())
        pooled = compute(*(tensor.reshape(1, 1, -1, 12) for tensor in tensors))
        assert metrics[f"{name}_pooled"] == pytest.approx(pooled.item())
