"""What an image's values say of themselves: which of them are black and white, and whether they are CT."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Shaped

# The values that become black and white.
Range = tuple[float, float]
# CT has a fixed range, which keeps padding and metal from shifting the scale.
HOUNSFIELD_RANGE = (-1000.0, 1000.0)
_AIR, _DENSE_BONE, _CT_VALUES, _CT_PER_METAL = -500, 500, (-1024, 3071), 20
# Lung, air and a scanner's padding, and what lies between those and fat.
_AIRY, _ABOVE_AIR = (-3100, _AIR), (_AIR, -200)
# The share of the values, at each end, that may be outliers.
_TAIL = 0.005
# How far a resize may overshoot, as a share of the full scale.
_OVERSHOOT = 0.15
# What programs multiply 8-bit values by to fill 16, 14, 12 or 10 bits.
_WIDENINGS = (257, 256, 64, 16, 4)
_BIT_DEPTHS = (8, 10, 12, 14, 16)
_LARGEST_Z_SCORE = 16
_MILLION = 2**20


def robust_range(values: Shaped[np.ndarray, "*shape"]) -> Range:
    """Neither a few outliers, nor a scale or an offset, nor a wide background changes what it shows."""
    return _range_of(_ordered(values))


def _ordered(values: Shaped[np.ndarray, "*shape"]) -> Float[np.ndarray, "n"]:
    # An odd step, lest it meet the same few columns of every row.
    return np.sort(values.flat[:: values.size // _MILLION | 1]).astype(np.float64)


def _range_of(ordered: Float[np.ndarray, "n"]) -> Range:
    background = ordered[_tail_of(ordered)]
    brighter = ordered[ordered.searchsorted(background, "right") :]
    high = brighter[-1 - _tail_of(brighter)] if len(brighter) else background
    # A filler such as -9999 lies far below all that was measured.
    if (
        background < _CT_VALUES[0]
        and len(brighter)
        and 0 < 2 * (high - brighter[0]) < brighter[0] - background
    ):
        return _range_of(brighter)
    darker = ordered[: ordered.searchsorted(high)]
    low = darker[_tail_of(darker)] if len(darker) else high
    # The room that the tails would take in an even ramp, which so stays whole.
    margin = (high - low) * _tail_of(ordered) / max(len(ordered) - 1 - 2 * _tail_of(ordered), 1)
    return float(max(low - margin, ordered[0])), float(min(high + margin, ordered[-1]))


def picture_range(values: Shaped[np.ndarray, "*shape"]) -> Range | None:
    """The full scale, if these are an 8-bit picture in another type: as it is, over 255, or widened."""
    if widened := widened_range(values, _WIDENINGS):
        return widened
    low, high = robust_range(values)
    if low < -_OVERSHOOT * high:
        return None
    if values.dtype.kind in "fb" and high <= 1 + _OVERSHOOT:
        # A picture has a grey level or two at least.
        return (0, 1) if high * 255 > 2 or high == low else None
    return (0, 255) if high <= 255 * (1 + _OVERSHOOT) and not are_normalised(values, high) else None


def is_exact_picture(values: Shaped[np.ndarray, "*shape"]) -> bool:
    """As against a scan that happens to be dim, which has fractions of a grey level, or 16-bit integers."""
    if not (scale := picture_range(values)):
        return False
    greys = _ordered(values) * (255 / scale[1])
    is_scanners = scale[1] == 255 and values.dtype.kind != "f" and values.itemsize == 2
    return not is_scanners and bool(np.abs(greys - np.rint(greys)).max() < 0.1)


def are_normalised(values: Shaped[np.ndarray, "*shape"], high: float) -> bool:
    """Such as fractions or z-scores. `high` is the top of their robust range."""
    return abs(high) < _LARGEST_Z_SCORE and not _are_multiples(values, 1)


def widened_range(values: Shaped[np.ndarray, "*shape"], factors: Sequence[int]) -> Range | None:
    low, high = float(values.min()), float(values.max())
    fitting = (f for f in factors if low >= 0 and 255 < high <= 255 * f and _are_multiples(values, f))
    return next(((0, 255 * factor) for factor in fitting), None)


def looks_like_ct(values: Shaped[np.ndarray, "*shape"]) -> bool:
    """Air is a peak of its own, whereas a signed image's noise thins out on the way down to it."""
    ordered = _ordered(values)
    air, above = (int(np.ptp(ordered.searchsorted(ends, "right"))) for ends in (_AIRY, _ABOVE_AIR))
    return air > max(above, _tail_of(ordered)) and _is_within_ct(values)


def could_be_ct(values: Shaped[np.ndarray, "*shape"]) -> bool:
    """A crop may have no air. But none has bone without any fat or noise below the value of water."""
    return bool(values.min() < 0) or robust_range(values)[1] <= _DENSE_BONE


def bit_depth_range(values: Shaped[np.ndarray, "*shape"]) -> Range:
    """What models of format version 1 were trained with. One bright pixel changes it."""
    low, high = float(values.min()), float(values.max())
    if low <= _AIR and _is_within_ct(values):
        return HOUNSFIELD_RANGE
    if low >= 0 and high <= 1 and values.dtype.kind in "fb":
        return 0, 1
    if low < 0 or high >= 2 ** _BIT_DEPTHS[-1] or not _are_multiples(values, 1):
        return low, high
    return widened_range(values, _WIDENINGS) or (0, next(2**n - 1 for n in _BIT_DEPTHS if high < 2**n))


def parts_of(values: np.ndarray) -> list[np.ndarray]:
    """Views of about a million values, so that a volume is never held in 64 bits."""
    return np.array_split(values, min(len(values), values.size // _MILLION + 1))


def _tail_of(ordered: Shaped[np.ndarray, "n"]) -> int:
    return min(math.ceil(_TAIL * len(ordered)), (len(ordered) - 1) // 2)


def _is_within_ct(values: Shaped[np.ndarray, "*shape"]) -> bool:
    """Other signed images reach below air too, but much of them lies beyond what CT measures."""
    reached = sum(np.count_nonzero(part >= _CT_VALUES[0]) for part in parts_of(values))
    beyond = sum(np.count_nonzero(part > _CT_VALUES[1]) for part in parts_of(values))
    return bool(reached > _CT_PER_METAL * beyond)


def _are_multiples(values: Shaped[np.ndarray, "*shape"], factor: int) -> bool:
    if factor == 1 and values.dtype.kind != "f":
        return True
    return not any((part % np.int32(factor)).any() for part in parts_of(values))
