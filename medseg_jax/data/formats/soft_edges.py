"""Telling JPEG noise and blended edges from labels, and giving each pixel the label that it came from."""

import itertools
from collections.abc import Collection

import numpy as np
from jaxtyping import Bool, Float, Int

from medseg_jax.data.formats.labels import (
    BACKGROUND,
    VISIBLE,
    WHITE,
    is_colour,
    pack,
    unpack,
)

# How far JPEG noise strays from a label's value, as a share of the brightest value.
NOISE = 0.08
# Ringing never strays this far from a blend.
_NO_BLEND = 0.4
_MOST_LABELS = 16
# JPEG codes colour in blocks of this many pixels a side.
_THICK = 16
_LUMA = (0.299, 0.587, 0.114)


def is_soft(values: Int[np.ndarray, "*slices h w"], found: Int[np.ndarray, "n"], named: int = 1) -> bool:
    """Whether its values, which are `found`, are blends, noise or a gradient, and not so many labels.

    One or two blends alone could as well be thin labels, and are taken so where any labels are `named`,
    which counts them. Where many are, they number objects.
    """
    if len(found) < 3 or named > _MOST_LABELS or (found[-1] < VISIBLE and len(found) <= _MOST_LABELS):
        return False
    rows, coloured = values.reshape(-1, values.shape[-1]), is_colour(int(found[-1]))
    row, column = np.nonzero(rows[:, 1:] != rows[:, :-1])
    before, after = rows[row, column].astype(np.int64), rows[row, column + 1].astype(np.int64)
    # Points and lines on the background are labels, however thin.
    if 5 * np.count_nonzero((before != BACKGROUND) & (after != BACKGROUND)) <= len(row):
        return False
    brightness = unpack(found, coloured).max(0)
    peak = int(brightness.max())
    # JPEG scatters the values just below white, and so do numbered objects, but those take every number.
    if len(set(brightness[brightness > 240])) > 2 and peak <= WHITE and len(found) < WHITE / 2:
        return True
    # Noise and gradients move by small steps. Objects numbered in reading order do so only along the rows.
    if len(found) > _MOST_LABELS and all(
        _usual_step(each, coloured) <= np.clip(peak / 32, 2, 8) for each in (rows, rows.T)
    ):
        return True
    # A label is at least two pixels thick, and a blend lies along a line.
    near = [
        rows[np.clip(row + down, 0, len(rows) - 1), np.minimum(column + 2, rows.shape[1] - 1)] == after
        for down in (0, -1, 1)
    ]
    entered, which, counts = np.unique(after, return_inverse=True, return_counts=True)
    thin = unpack(entered[np.bincount(which, near[0] & (near[1] | near[2])) < counts / 3], coloured).max(0)
    if len(thin) < 3:
        return not named and np.count_nonzero((thin >= VISIBLE) & (thin < peak)) == len(found) - 2
    return peak >= VISIBLE and 2 * len(thin) > len(found)


def leeway_of(target: Bool[np.ndarray, "*slices h w"]) -> float:
    """How far `harden` may miss the target's label, as a share of it. Blending shifts what is thin."""
    edges = np.count_nonzero(target[..., 1:] != target[..., :-1])
    return 2 * NOISE if np.count_nonzero(target) > _THICK * edges / 2 else 0.5


def are_alike(one: int, other: int, leeway: float) -> bool:
    shades = unpack(np.array([one, other]), is_colour(one) or is_colour(other))
    return bool(np.ptp(shades, axis=1).max() <= leeway * shades.max())


def _usual_step(rows: Int[np.ndarray, "h w"], coloured: bool) -> float:
    changes = rows[:, 1:] != rows[:, :-1]
    before, after = (unpack(side[changes].astype(np.int64), coloured) for side in (rows[:, :-1], rows[:, 1:]))
    return float(np.median(np.abs(after - before).max(0))) if changes.any() else 0


def harden(
    values: Int[np.ndarray, "*slices h w"], found: Int[np.ndarray, "n"], named: Collection[int]
) -> tuple[Int[np.ndarray, "*slices h w"], float]:
    """Each pixel as the nearest label, and the share of the pixels that were far from any.

    The labels are the background, those that are `named`, those that fill flat patches, and thin ones.
    """
    rows, coloured = values.reshape(-1, values.shape[-1]), is_colour(int(found[-1]))
    pixels = unpack(rows, coloured).astype(np.int16 if coloured or rows.dtype == np.uint8 else np.int32)
    noise = NOISE * int(pixels.max())
    known = _with_named(_plateaus(pixels, noise), named, noise)
    centres = np.array(sorted(_with_thin(known, unpack(found, coloured).T), key=np.sum))
    nearest, sample = _nearest(pixels, centres), np.s_[::4, ::4]
    far = np.abs(pixels[:, *sample] - centres.T[:, nearest[sample]]).max(0) > noise
    return pack(centres.T).astype(np.int32)[nearest].reshape(values.shape), float(far.mean())


def _plateaus(pixels: Int[np.ndarray, "c h w"], noise: float) -> list[Int[np.ndarray, "c"]]:
    """Noise and soft edges never fill a flat patch, and a slope's values never crowd around one."""
    flat = pixels[:, _flat(pixels, noise / 4) & (pixels.max(0) > noise / 2)]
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
    return [np.where(c <= noise / 2, 0, np.where(abs(c - WHITE) <= noise / 2, WHITE, c)) for c in centres]


def _with_named(
    centres: list[Int[np.ndarray, "c"]], named: Collection[int], noise: float
) -> list[Int[np.ndarray, "c"]]:
    """A named label takes the place of the patch that is nearly it."""
    coloured, exact = len(centres[0]) == 3, centres[:1]
    for label in sorted(named) if len(named) <= _MOST_LABELS else ():
        if label > noise and (coloured or not is_colour(label)):
            exact.append(unpack(np.array(label), coloured))
    others = [c for c in centres if all(np.abs(c - each).max() > noise for each in exact)]
    return exact + others


def _with_thin(centres: list[Int[np.ndarray, "c"]], shades: Int[np.ndarray, "n c"]) -> list[np.ndarray]:
    """A label too thin for a patch shows as a shade that no blend of two others could give."""
    peak, points = shades.max(), _luma_and_chroma(shades)
    while len(centres) <= _MOST_LABELS:
        pairs = itertools.combinations_with_replacement(map(_luma_and_chroma, centres), 2)
        offs = np.array([list(map(_off_the_line, points, *pair)) for pair in pairs])
        apart = offs.max(1).min(0)
        # JPEG pales a small object's colour, so of the shades that stand apart the purest is its own.
        shade = shades[(offs.sum(1).min(0) * (apart > _NO_BLEND * peak)).argmax()].astype(np.int64)
        # Blending dims what is thin.
        if len(centres) > 1 and _are_primary(np.array(centres)):
            shade = (shade > WHITE // 2) * WHITE
        elif 0.75 * WHITE < shade.max() < WHITE:
            shade = shade * WHITE // shade.max()
        if apart.max() <= _NO_BLEND * peak or any((shade == centre).all() for centre in centres):
            break
        centres = [*centres, shade]
    return centres


def _luma_and_chroma(colours: Int[np.ndarray, "*n c"]) -> tuple[np.ndarray, np.ndarray]:
    """JPEG blends the two apart, since it keeps colour more coarsely."""
    luma = np.average(colours, -1, _LUMA[: colours.shape[-1]], keepdims=True)
    return luma, colours - luma


def _off_the_line(
    points: Float[np.ndarray, "n c"], start: Float[np.ndarray, "c"], end: Float[np.ndarray, "c"]
) -> Float[np.ndarray, "n"]:
    line = end - start
    along = ((points - start) @ line / max(line @ line, 1)).clip(0, 1)
    return np.abs(points - start - along[:, None] * line).max(1)


def _are_primary(centres: Int[np.ndarray, "n c"]) -> bool:
    return centres.shape[1] == 3 and not (centres % WHITE).any()


def _nearest(pixels: Int[np.ndarray, "c h w"], centres: Int[np.ndarray, "n c"]) -> Int[np.ndarray, "h w"]:
    if len(pixels) == 1:
        return _nearest_grey(pixels[0], centres[:, 0])
    if _are_primary(centres):  # They are cut channel by channel.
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
