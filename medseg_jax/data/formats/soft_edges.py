"""Telling JPEG noise and blended edges from labels, and giving each pixel the label that it came from."""

from collections.abc import Collection

import numpy as np
from jaxtyping import Bool, Int

from medseg_jax.data.formats.labels import (
    BACKGROUND,
    VISIBLE,
    WHITE,
    is_colour,
    label_of,
    unpack,
)

# How far JPEG noise strays from a label's value, as a share of the brightest value.
NOISE = 0.08
_MOST_LABELS = 16


def is_soft(values: Int[np.ndarray, "*slices h w"], found: Int[np.ndarray, "n"]) -> bool:
    """Whether its values, which are `found`, are blends, noise or a gradient, and not so many labels."""
    if len(found) < 4 or (found[-1] < VISIBLE and len(found) <= _MOST_LABELS):
        return False
    rows = values.reshape(-1, values.shape[-1])
    left, right = rows[:, :-1], rows[:, 1:]
    steps = left != right
    before, after = left[steps].astype(np.int64), right[steps].astype(np.int64)
    # Points and lines on the background are labels, however thin.
    if 5 * np.count_nonzero((before != BACKGROUND) & (after != BACKGROUND)) < len(before) or not len(before):
        return False
    if len(found) > _MOST_LABELS and np.median(np.abs(after - before)) <= 2:
        return True
    # A label fills blocks of 2 × 2 pixels, and a blend lies along a line. Only the runs' starts are asked.
    row, column = np.nonzero(steps[:-1, :-1])
    starts = rows[row, column + 1]
    below = rows[row + 1, column + 1] == starts
    in_block = ~steps[row, column + 1] & (below & (rows[row + 1, column + 2] == starts))
    in_block |= ~steps[row, column + 1] & (rows[row - 1, column + 1] == starts) & ~steps[row - 1, column + 1]
    _, which, counts = np.unique(starts, return_inverse=True, return_counts=True)
    thin = np.count_nonzero(np.bincount(which, in_block) < counts / 3)
    return found[-1] >= VISIBLE and thin >= 3 and 2 * thin > len(found)


def harden(
    values: Int[np.ndarray, "*slices h w"], named: Collection[int]
) -> tuple[Int[np.ndarray, "*slices h w"], float]:
    """Each pixel as the nearest label, and the share of the pixels that were far from any.

    The labels are the background, the values that fill flat patches, and those that are `named`.
    """
    rows = values.reshape(-1, values.shape[-1])
    coloured = is_colour(int(rows.max()))
    pixels = unpack(rows, coloured).astype(np.int16 if coloured or rows.dtype == np.uint8 else np.int32)
    noise = NOISE * int(pixels.max())
    centres = _with_named(_plateaus(pixels, noise), named, noise)
    nearest = _nearest(pixels, centres)
    labels = np.array([label_of(centre) for centre in centres], np.int32)
    sample = np.s_[::4, ::4]
    far = np.abs(pixels[:, *sample] - centres.T[:, nearest[sample]]).max(0) > noise
    return labels[nearest].reshape(values.shape), float(far.mean())


def _plateaus(pixels: Int[np.ndarray, "c h w"], noise: float) -> list[Int[np.ndarray, "c"]]:
    """Noise and soft edges never fill a flat patch, and a slope's values never crowd around one."""
    brightness = pixels.max(0)
    flat = pixels[:, _flat(pixels, noise / 4) & (brightness > noise / 2)]
    flat = flat[:, :: flat.shape[1] // 20_000 + 1]
    centres, left = [np.zeros(len(pixels), np.int64)], flat.max(0, initial=0) > noise
    while left.any() and len(centres) <= _MOST_LABELS:
        candidates = flat[:, left].astype(np.int64)
        keys = 256 ** np.arange(len(pixels)) @ candidates
        _, first, counts = np.unique(keys, return_index=True, return_counts=True)
        centre = candidates[:, first[counts.argmax()]]
        distance = np.abs(flat - centre[:, None]).max(0)
        if len(centres) == 1 or 2 * np.count_nonzero(distance <= noise / 4) > (distance <= noise).sum():
            centres.append(centre)
        left &= distance > noise
    # A label too thin for a patch shows as a value that no blend of the others could give.
    peak = pixels.reshape(len(pixels), -1)[:, brightness.argmax()].astype(np.int64)
    if peak.max() > 1.5 * np.max(centres):
        # Blending dims what is thin.
        centres.append(np.rint(peak * WHITE / peak.max()).astype(int) if 190 < peak.max() < WHITE else peak)
    return [np.where(c <= noise / 2, 0, np.where(abs(c - WHITE) <= noise / 2, WHITE, c)) for c in centres]


def _with_named(
    centres: list[Int[np.ndarray, "c"]], named: Collection[int], noise: float
) -> Int[np.ndarray, "n c"]:
    """A named label takes the place of the patch that is nearly it. The darkest comes first."""
    coloured, exact = len(centres[0]) == 3, centres[:1]
    for label in sorted(named) if len(named) <= _MOST_LABELS else ():
        if label > noise and (coloured or not is_colour(label)):
            exact.append(unpack(np.array(label), coloured))
    others = [c for c in centres if all(np.abs(c - each).max() > noise for each in exact)]
    return np.array(sorted(exact + others, key=np.sum))


def _nearest(pixels: Int[np.ndarray, "c h w"], centres: Int[np.ndarray, "n c"]) -> Int[np.ndarray, "h w"]:
    if len(pixels) == 1:
        return _nearest_grey(pixels[0], centres[:, 0])
    if np.isin(centres, (0, WHITE)).all():  # Primary colours are cut channel by channel.
        bits, on = np.array([1, 2, 4], np.uint8), pixels > WHITE // 2
        index = np.zeros(8, np.uint8)
        index[centres // WHITE @ bits] = range(len(centres))
        return index[on[0] * bits[0] | on[1] * bits[1] | on[2] * bits[2]]
    points = centres.astype(np.float32)
    closeness = np.tensordot(2 * points, pixels, 1) - (points**2).sum(1)[:, None, None]
    return closeness.argmax(0)


def _nearest_grey(greys: Int[np.ndarray, "h w"], levels: Int[np.ndarray, "n"]) -> Int[np.ndarray, "h w"]:
    nearest = np.zeros(greys.shape, np.uint8)
    for middle in (levels[1:] + levels[:-1]) // 2:
        nearest += greys > int(middle)
    if len(levels) < 3:
        return nearest
    from scipy import ndimage  # Slow to import, and few masks get this far.

    # An edge between two greys passes through those between them, which are labels only near their patches.
    darkest, brightest = ndimage.minimum_filter(nearest, 7), ndimage.maximum_filter(nearest, 7)
    patches = _flat(nearest[None], 0) & _flat(greys[None], NOISE * levels[-1])
    for index in range(1, len(levels) - 1):
        here = nearest == index
        shell = here & (darkest < index) & (brightest > index) & ~ndimage.maximum_filter(here & patches, 7)
        low, high = darkest[shell], brightest[shell]
        nearest[shell] = np.where(greys[shell] > (levels[low] + levels[high]) // 2, high, low)
    return nearest


def _flat(pixels: Int[np.ndarray, "c h w"], tolerance: float) -> Bool[np.ndarray, "h w"]:
    """Pixels within `tolerance` of those two steps away on all four sides."""
    flat = np.zeros(pixels.shape[1:], bool)
    down = (np.abs(pixels[:, 2:, 2:-2] - pixels[:, :-2, 2:-2]) <= int(tolerance)).all(0)
    across = (np.abs(pixels[:, 2:-2, 2:] - pixels[:, 2:-2, :-2]) <= int(tolerance)).all(0)
    flat[2:-2, 2:-2] = down[2:] & down[:-2] & across[:, 2:] & across[:, :-2]
    return flat
