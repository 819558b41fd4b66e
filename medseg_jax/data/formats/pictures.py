"""Any flat image as 8-bit RGB: a file of any format, a Pillow image or an array."""

import os
from typing import Any

import numpy as np
from etils import epath
from PIL import Image, ImageOps

from medseg_jax.data.formats.images import (
    DecodedImage,
    array_to_rgb,
    decode_picture,
    is_dicom,
    read_content,
    to_rgb,
)
from medseg_jax.data.formats.intensity import Window, naming
from medseg_jax.data.formats.ranges import are_normalised, picture_range, robust_range
from medseg_jax.errors import UserError
from medseg_jax.storage.files import PathLike

ImageLike = PathLike | Image.Image | np.ndarray


def as_picture(image: ImageLike, window: Window | None) -> DecodedImage:
    if isinstance(image, str | os.PathLike):
        return read_picture(epath.Path(image), window)
    pixels = pixels_of(image)
    _require_plain_units(pixels, window)
    return DecodedImage(array_to_rgb(pixels, window), deep=pixels.dtype != np.uint8)


def pixels_of(image: Image.Image | np.ndarray) -> np.ndarray:
    if not isinstance(image, Image.Image):
        return as_array(image, "An image")
    upright = ImageOps.exif_transpose(image)
    return np.asarray(upright if image.mode[0] in "IF" else to_rgb(upright))


def _require_plain_units(pixels: np.ndarray, window: Window | None) -> None:
    """Scanners give 16-bit integers. In any other type, 0 to 255 is as likely a picture that was cast."""
    is_cast = pixels.size and (pixels.dtype.kind == "f" or pixels.itemsize > 2) and np.isfinite(pixels).all()
    if not is_cast or window in ("robust", "bit_depth"):
        return
    scale = picture_range(pixels)
    if window is None and scale is None and are_normalised(pixels, robust_range(pixels)[1]):
        raise UserError(
            f"This array, from {pixels.min():.3g} to {pixels.max():.3g}, may be an 8-bit image that was "
            "normalised. Give that image as uint8, or have a scan stretched with `data.window=robust`."
        )
    if window is not None and scale == (0, 255) and pixels.any():
        raise UserError(
            f"This {pixels.dtype} array may be an 8-bit image, or values for the model's window. Give an "
            "image as uint8, from 0 to 255, or a scanner's values as int16."
        )


def as_array(value: Any, what: str) -> np.ndarray:
    """Of numbers, from NumPy, JAX, PyTorch or nested lists."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"{what} cannot be read as an array ({error}).") from error
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise UserError(f"{what} must be a path or an array of numbers, not {type(value).__name__}.")
    return array


def read_image(path: epath.Path, window: Window | None = None) -> Image.Image:
    return read_picture(path, window).image


def read_picture(path: epath.Path, window: Window | None = None) -> DecodedImage:
    """Any image but a volume."""
    with naming(path):
        if is_dicom(path):
            from medseg_jax.data.formats.dicom import read_dicom

            return read_dicom(path, window)
        return decode_picture(read_content(path), path, window)
