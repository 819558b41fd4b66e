"""From values deeper than 8 bits to the 8 bits that models see."""

import math

import numpy as np
from jaxtyping import Shaped, UInt8

from medseg_jax.config.settings import Rule
from medseg_jax.errors import UserError

# A centre and a width, or the name of a rule.
Window = tuple[float, float] | Rule
# The window of a model whose folders had different ones. It is good for 8-bit images only.
UNDECIDED: Window = (math.nan, math.nan)
_BIT_DEPTHS = (8, 10, 12, 14, 16)
# What programs multiply 8-bit values by to fill 16, 14, 12 or 10 bits.
_WIDENINGS = (257, 256, 64, 16, 4)
# CT has a fixed range, which keeps padding and metal from shifting the scale.
_AIR, _HOUNSFIELD_RANGE = -500, (-1000.0, 1000.0)
_CT_VALUES, _CT_PER_METAL = (-1024, 3071), 20


def to_8_bits(
    values: Shaped[np.ndarray, "*shape"], window: Window | None = None, is_ct: bool | None = None
) -> UInt8[np.ndarray, "*shape"]:
    """One scale for the whole of an image or volume. 8-bit values are taken to be windowed already.

    `is_ct` is what the file says of itself, if anything.
    """
    if values.dtype == np.uint8:
        return values
    require_decided(window)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        finite = values[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
        values = np.nan_to_num(values, nan=low, neginf=low, posinf=high)
    return stretch(values, *(bounds(window) if isinstance(window, tuple) else _natural_range(values)))


def require_decided(window: Window | None) -> None:
    if window is UNDECIDED:
        raise UserError("The model was trained with several windows. Choose one with `data.window=...`")


def as_hashed(window: Window | None) -> Window | None:
    """Stored runs hash the rule of their time as no window at all."""
    return None if window == "bit_depth" else window


def bounds(window: tuple[float, float]) -> tuple[float, float]:
    centre, width = window
    return centre - width / 2, centre + width / 2


def stretch(values: Shaped[np.ndarray, "*shape"], low: float, high: float) -> UInt8[np.ndarray, "*shape"]:
    """Black up to `low`, and white from `high`."""
    result = np.empty(values.shape, np.uint8)
    for part, target in zip(_parts(values), _parts(result), strict=True):
        target[...] = np.rint((part.astype(np.float64) - low) * (255 / (high - low or 1))).clip(0, 255)
    return result


def _natural_range(values: Shaped[np.ndarray, "*shape"]) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    if low <= _AIR and _is_ct(values):
        return _HOUNSFIELD_RANGE
    if low >= 0 and high <= 1 and values.dtype.kind in "fb":
        return 0, 1
    if low < 0 or high >= 2 ** _BIT_DEPTHS[-1] or not _are_multiples(values, 1):
        return low, high
    for factor in _WIDENINGS:
        if 255 < high <= 255 * factor and _are_multiples(values, factor):
            return 0, 255 * factor
    return 0, next(2**bits - 1 for bits in _BIT_DEPTHS if high < 2**bits)


def _is_ct(values: Shaped[np.ndarray, "*shape"]) -> bool:
    """Other signed images reach below air too, but much of them lies beyond what CT measures."""
    reached = sum(np.count_nonzero(part >= _CT_VALUES[0]) for part in _parts(values))
    beyond = sum(np.count_nonzero(part > _CT_VALUES[1]) for part in _parts(values))
    return bool(reached > _CT_PER_METAL * beyond)


def _are_multiples(values: Shaped[np.ndarray, "*shape"], factor: int) -> bool:
    if factor == 1 and values.dtype.kind != "f":
        return True
    return not any((part % np.int32(factor)).any() for part in _parts(values))


def _parts(values: np.ndarray) -> list[np.ndarray]:
    """Views of about a million values, so that a volume is never held in 64 bits."""
    return np.array_split(values, min(len(values), values.size // 2**20 + 1))
