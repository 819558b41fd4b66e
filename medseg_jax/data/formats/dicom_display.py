"""From a DICOM file's stored values to what a viewer shows, by the standard's part 3, C.7.6.3 and C.11."""

from typing import Any

import numpy as np
import pydicom
from jaxtyping import Bool, Int, Shaped, UInt8

from medseg_jax.data.formats.intensity import Window, bounds, stretch, to_8_bits

# "Other" and "secondary capture", which converters write whatever the scanner was.
_NO_MODALITY = ("OT", "SC")
_PALETTES = [f"{colour}PaletteColorLookupTable" for colour in ("Red", "Green", "Blue")]


def shown_colours(
    stored: Shaped[np.ndarray, "h w *c"], dataset: pydicom.Dataset
) -> UInt8[np.ndarray, "h w 3"]:
    """Scaled by the bits that the file has, so that a dark picture stays dark."""
    if stored.ndim == 3:
        return stored if stored.dtype == np.uint8 else stretch(stored, 0, 2**dataset.BitsStored - 1)
    descriptor = dataset.RedPaletteColorLookupTableDescriptor
    if "SegmentedRedPaletteColorLookupTableData" in dataset:
        table = pydicom.pixels.apply_color_lut(descriptor[1] + np.arange(_length(descriptor)), dataset)[:, :3]
    else:
        table = np.stack(
            [_entries(dataset[f"{name}Data"].value, descriptor, dataset) for name in _PALETTES], -1
        )
    # Whatever the descriptor says, 8 bits may lie in either byte of an entry.
    white = 255 if table.max() <= 255 else 65535 if (table % 256).any() else 255 * 256
    return _look_up(stored, stretch(table, 0, white), descriptor)


def shown_greys(
    stored: Shaped[np.ndarray, "h w"], dataset: pydicom.Dataset, window: Window | None
) -> tuple[UInt8[np.ndarray, "h w"], bool]:
    """And whether they are deep. A given centre and width come first, then the file's own, then a rule."""
    inverted = (
        dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    )
    scanned = _scanned(stored, dataset, inverted)
    values = _rescaled(stored if scanned is None else stored[scanned], dataset)
    deep, modality = values.dtype != np.uint8, dataset.get("Modality")
    is_ct = modality == "CT" if modality and modality not in _NO_MODALITY else None
    # A model of CT sees the same tissue in the same grey, whichever window the file suggests.
    is_fixed = isinstance(window, tuple) or (window == "ct" and is_ct and linear_window(dataset))
    grey = None if deep and is_fixed else _own_window(values, dataset)
    grey = to_8_bits(values, window, is_ct) if grey is None else grey
    grey = 255 - grey if inverted else grey
    if scanned is None:
        return grey, deep
    padded = np.zeros(stored.shape, np.uint8)
    padded[scanned] = grey
    return padded, deep


def linear_window(dataset: pydicom.Dataset) -> tuple[float, float] | None:
    """The file's first, as the centre and width that `data.window` would need for the same greys."""
    window, function = _first_window(dataset), dataset.get("VOILUTFunction")
    if not window or function == "SIGMOID":
        return None
    return window if function == "LINEAR_EXACT" or window[1] <= 1 else (window[0] - 0.5, window[1] - 1)


def _first_window(dataset: pydicom.Dataset) -> tuple[float, float] | None:
    centre, width = (numbers(dataset.get(keyword)) for keyword in ("WindowCenter", "WindowWidth"))
    return (centre[0], width[0]) if centre and width and width[0] > 0 else None


def numbers(value: Any) -> tuple[float, ...]:
    """Of a field with any number of values."""
    return () if value in (None, "") else tuple(map(float, np.atleast_1d(value)))


def _scanned(
    stored: Shaped[np.ndarray, "h w"], dataset: pydicom.Dataset, inverted: bool
) -> Bool[np.ndarray, "h w"] | None:
    """Where there is no padding, or None for everywhere."""
    ends = [dataset.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if not isinstance(ends[0], int):
        return None
    padding = np.array([end for end in ends if isinstance(end, int)])
    # Files write -2000 as 63536, and the reverse.
    low, high = np.sort(padding.astype(stored.dtype) if stored.itemsize == 2 else padding)[[0, -1]].tolist()
    scanned = (stored < low) | (stored > high)
    if scanned.all() or not scanned.any():
        return None
    least, most = float(stored[scanned].min()), float(stored[scanned].max())
    # Some files name a value that tissue has too: one among the others, or the white at their end.
    is_tissue = least - 1 <= low and high < most if inverted else least < low and high <= most + 1
    return None if is_tissue and low >= 0 else scanned


def _rescaled(stored: Shaped[np.ndarray, "*shape"], dataset: pydicom.Dataset) -> Shaped[np.ndarray, "*shape"]:
    if tables := dataset.get("ModalityLUTSequence"):
        descriptor = tables[0].LUTDescriptor
        return _look_up(stored, _entries(tables[0].LUTData, descriptor, dataset), descriptor)
    slope, intercept = float(dataset.get("RescaleSlope") or 1), float(dataset.get("RescaleIntercept") or 0)
    return stored if (slope, intercept) == (1, 0) else stored * slope + intercept


def _own_window(
    values: Shaped[np.ndarray, "*shape"], dataset: pydicom.Dataset
) -> UInt8[np.ndarray, "*shape"] | None:
    """The file's first window or look-up table."""
    if linear := linear_window(dataset):
        return stretch(values, *bounds(linear))
    if sigmoid := _first_window(dataset):
        return stretch(np.tanh(2 * (values - sigmoid[0]) / sigmoid[1]), -1, 1)
    if tables := dataset.get("VOILUTSequence"):
        descriptor = tables[0].LUTDescriptor
        table = _entries(tables[0].LUTData, descriptor, dataset)
        # Descriptors often say 16 bits of a table that has 12.
        white = 2 ** max(int(table.max()).bit_length(), 8) - 1
        return _look_up(values, stretch(table, 0, white), descriptor)
    return None


def _entries(
    data: bytes | list[int], descriptor: list[int], dataset: pydicom.Dataset
) -> Int[np.ndarray, "n"]:
    """pydicom 3.0's own look-ups wrap around in a table of 8 bits, and refuse one of two entries a word."""
    length, order = _length(descriptor), "<" if dataset.original_encoding[1] else ">"
    words = np.frombuffer(data, f"{order}u2") if isinstance(data, bytes) else np.ravel(data)
    words = words.astype("<u2")
    table = words.view(np.uint8) if len(words) == (length + 1) // 2 < length else words
    return table[:length].astype(np.uint8) if descriptor[2] == 8 and table.max() <= 255 else table[:length]


def _length(descriptor: list[int]) -> int:
    return descriptor[0] % 2**16 or 2**16


def _look_up(values: np.ndarray, table: np.ndarray, descriptor: list[int]) -> np.ndarray:
    first = descriptor[1]
    if first >= 2**15 and values.min() < 0:  # Written unsigned.
        first -= 2**16
    whole = np.rint(values) if values.dtype.kind == "f" else values
    return table.take(whole.astype(np.int64) - first, axis=0, mode="clip")
