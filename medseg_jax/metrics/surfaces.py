"""Distances between the boundaries of two masks, in two or three dimensions."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage, spatial

# A tree search costs by the boundary's length and a distance transform by the area, about this much less.
_PIXELS_PER_POINT = 32


def surface_scores(
    prediction: Bool[np.ndarray, "*shape"],
    truth: Bool[np.ndarray, "*shape"],
    spacing: Sequence[float],
    tolerance: float,
) -> tuple[float, float]:
    """HD95 and the normalised surface distance from a `truth` that is not empty. `spacing` is per axis."""
    steps = np.array(spacing, np.float64)
    if not prediction.any():  # Worse than any prediction could be, so that giving up never pays.
        return float(np.linalg.norm(truth.shape * steps)), 0.0
    box = _bounding_box(prediction | truth)
    predicted, true = _boundary(prediction[box]), _boundary(truth[box])
    both_ways = _distances(predicted, true, steps), _distances(true, predicted, steps)
    near = sum(np.count_nonzero(distances <= np.float32(tolerance)) for distances in both_ways)
    hd95 = max(np.percentile(distances, 95) for distances in both_ways)
    return float(hd95), float(near / sum(map(len, both_ways)))


def _bounding_box(mask: Bool[np.ndarray, "*shape"]) -> tuple[slice, ...]:
    axes = range(mask.ndim)
    used = [np.flatnonzero(mask.any(tuple(other for other in axes if other != axis))) for axis in axes]
    return tuple(slice(places[0], places[-1] + 1) for places in used)


def _boundary(mask: Bool[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
    """Its pixels that share a side with the background or the edge. SciPy's erosion is far slower."""
    padded, inner = np.pad(mask, 1), mask.copy()
    for axis in range(mask.ndim):
        for shifted in (slice(None, -2), slice(2, None)):
            inner &= padded[tuple(shifted if other == axis else slice(1, -1) for other in range(mask.ndim))]
    return mask ^ inner


def _distances(
    sources: Bool[np.ndarray, "*shape"], targets: Bool[np.ndarray, "*shape"], steps: Float[np.ndarray, "axes"]
) -> Float[np.ndarray, "n"]:
    """From each source to its nearest target."""

    def places(mask: Bool[np.ndarray, "*shape"]) -> np.ndarray:
        return np.stack(np.unravel_index(np.flatnonzero(mask), mask.shape), axis=-1)

    points = places(sources)
    if (len(points) + np.count_nonzero(targets)) * _PIXELS_PER_POINT < sources.size:
        tree = spatial.KDTree(places(targets) * steps, leafsize=32)
        # Flat images have a thread each already.
        distances = tree.query(points * steps, workers=-1 if sources.ndim == 3 else 1)[0]
    else:
        nearest = ndimage.distance_transform_edt(~targets, steps, return_distances=False, return_indices=True)
        distances = np.linalg.norm((nearest[:, sources].T - points) * steps, axis=-1)
    # Rounded, so that twenty steps of 0.1 mm are within a tolerance of 2.
    return distances.astype(np.float32)
