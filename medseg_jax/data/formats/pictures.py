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
from medseg_jax.data.formats.intensity import Window
from medseg_jax.errors import UserError
from medseg_jax.storage.files import PathLike

ImageLike = PathLike | Image.Image | np.ndarray


def as_picture(image: ImageLike, window: Window | None) -> DecodedImage:
    if isinstance(image, str | os.PathLike):
        return read_picture(epath.Path(image), window)
    if isinstance(image, Image.Image):
        return DecodedImage(to_rgb(ImageOps.exif_transpose(image), window), deep=image.mode[0] in "IF")
    pixels = as_array(image, "An image")
    return DecodedImage(array_to_rgb(pixels, window), deep=pixels.dtype != np.uint8)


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
    if is_dicom(path):
        from medseg_jax.data.formats.dicom import read_dicom

        return read_dicom(path, window)
    return decode_picture(read_content(path), path, window)
