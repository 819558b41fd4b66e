"""From values of any depth to the 8 bits that models see. docs/windows.md has the rules."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Shaped, UInt8

from medseg_jax.config.settings import Rule
from medseg_jax.data.formats.ranges import (
    HOUNSFIELD_RANGE,
    Range,
    are_normalised,
    bit_depth_range,
    could_be_ct,
    parts_of,
    picture_range,
    robust_range,
    widened_range,
)
from medseg_jax.errors import UserError

# A centre and a width, or the name of a rule.
Window = tuple[float, float] | Rule
# The window of a model whose folders had different ones. It is good for 8-bit images only.
UNDECIDED: Window = (math.nan, math.nan)
# Normalised values fill less than this share of a window that is in a scanner's units.
_SLIVER = 0.05


class _BadValues(UserError):
    """Its message begins with "The image", for `naming` to replace."""


@contextlib.contextmanager
def naming(image: object) -> Iterator[None]:
    try:
        yield
    except _BadValues as error:
        raise UserError(str(error).replace("The image", str(image), 1)) from None


def to_8_bits(
    values: Shaped[np.ndarray, "*shape"], window: Window | None = None, is_ct: bool | None = None
) -> UInt8[np.ndarray, "*shape"]:
    """One scale for the whole of an image or volume. `is_ct` is what the file says of itself, if anything."""
    if values.dtype == np.uint8 and window != "robust":
        return values
    require_decided(window)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        finite = values[np.isfinite(values)]
        if not finite.size:
            raise _BadValues("The image holds no finite value. Replace or remove it.")
        values = np.nan_to_num(values, nan=finite.min(), neginf=finite.min(), posinf=finite.max())
    return stretch(values, *_range_under(window, values, is_ct))


def _range_under(window: Window | None, values: Shaped[np.ndarray, "*shape"], is_ct: bool | None) -> Range:
    if window == "bit_depth":
        return bit_depth_range(values)
    if isinstance(window, tuple):
        return bounds(window) if is_ct is not None else _checked(bounds(window), values)
    if is_ct is not None:
        return HOUNSFIELD_RANGE if is_ct else robust_range(values)
    if window == "ct":
        return _checked(HOUNSFIELD_RANGE, values, in_hounsfield=True)
    return (picture_range(values) if window is None else None) or robust_range(values)


def _checked(window: Range, values: Shaped[np.ndarray, "*shape"], in_hounsfield: bool = False) -> Range:
    """The window, unless the values are plainly in other units than its own."""
    if widened := widened_range(values, (257, 256)):
        return widened
    low, high = robust_range(values)
    is_sliver = high - low < _SLIVER * (window[1] - window[0]) and are_normalised(values, high)
    if is_sliver or window[1] <= low < high or (in_hounsfield and not could_be_ct(values)):
        raise _BadValues(
            f"The image has values from {low:.4g} to {high:.4g}, in other units than the window from "
            f"{window[0]:g} to {window[1]:g}. Give the scanner's own values or an 8-bit image, or choose "
            "another with `data.window=...`."
        )
    return window


def require_decided(window: Window | None) -> None:
    if window is UNDECIDED:
        raise UserError("The model was trained with several windows. Choose one with `data.window=...`")


def as_hashed(window: Window | None) -> Window | None:
    """Stored runs hash the rule of their time as no window at all."""
    return None if window == "bit_depth" else window


def bounds(window: tuple[float, float]) -> Range:
    centre, width = window
    return centre - width / 2, centre + width / 2


def stretch(values: Shaped[np.ndarray, "*shape"], low: float, high: float) -> UInt8[np.ndarray, "*shape"]:
    """Black up to `low`, and white from `high`."""
    result = np.empty(values.shape, np.uint8)
    for part, target in zip(parts_of(values), parts_of(result), strict=True):
        target[...] = np.rint((part.astype(np.float64) - low) * (255 / (high - low or 1))).clip(0, 255)
    return result
