"""Image files as upright 8-bit RGB."""

import re
from typing import NamedTuple

import numpy as np
from etils import epath
from PIL import Image, ImageOps

from medseg_jax.data.formats.decoded import MAX_PIXELS as MAX_PIXELS
from medseg_jax.data.formats.decoded import Raster
from medseg_jax.data.formats.intensity import Window, to_8_bits
from medseg_jax.data.formats.rasters import KINDS as KINDS
from medseg_jax.data.formats.rasters import decode, naming_damage, orientation_of
from medseg_jax.errors import UserError

_VOLUME_SUFFIXES = (".nii.gz", ".nii")
_DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
_RASTER_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif")
IMAGE_SUFFIXES = (*_RASTER_SUFFIXES, *_DICOM_SUFFIXES, *_VOLUME_SUFFIXES)
# After a preamble, or without one at a field of the first groups: 2, or 8 in either byte order.
_DICOM_START = re.compile(rb".{128}DICM|[\x02\x08]\0.\0|\0\x08\0", re.DOTALL)
_MAX_FILE_BYTES = 2 * 10**9
# Millimetres between rows, between columns and, in a volume, between slices.
Spacing = tuple[float, ...]


class DecodedImage(NamedTuple):
    """`deep` says that the file has more than 8 bits, so that a window changes `image`.

    `turned` says that an orientation tag moved the pixels but kept the shape, so no size would show it.
    """

    image: Image.Image
    spacing: Spacing | None = None
    deep: bool = False
    turned: bool = False


def stem_of(path: epath.Path) -> str:
    """The name without an image's extension. A DICOM file named `1.2.840.5` keeps all of it."""
    name = path.name
    return next((name[: -len(end)] for end in IMAGE_SUFFIXES if name.lower().endswith(end)), name)


def is_image(path: epath.Path) -> bool:
    """Hidden files, such as the `._scan.png` that macOS leaves on shared disks, are not."""
    return not path.name.startswith(".") and (path.name.lower().endswith(IMAGE_SUFFIXES) or is_dicom(path))


def is_volume(path: epath.Path) -> bool:
    return path.name.lower().endswith(_VOLUME_SUFFIXES)


def is_dicom(path: epath.Path) -> bool:
    """Scanners name files with no extension, or with dotted numbers, so those are looked into."""
    name = path.name.lower()
    if name.endswith(_DICOM_SUFFIXES):
        return True
    if re.search(r"\.[a-z][a-z0-9]*$", name) or name == "dicomdir" or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_DICOM_START.match(file.read(132)))


def read_content(path: epath.Path) -> bytes:
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    if path.stat().length > _MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than {_MAX_FILE_BYTES // 10**9} GB. Cut it into parts.")
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}).") from error


def decode_picture(content: bytes, path: epath.Path, window: Window | None) -> DecodedImage:
    with naming_damage(path):
        decoded = decode(content, path)
        if isinstance(decoded, Raster):
            return _picture_of(decoded, window)
        orientation = orientation_of(decoded)
        ImageOps.exif_transpose(decoded, in_place=True)
        deep = decoded.mode.startswith(("I", "F"))
        return DecodedImage(to_rgb(decoded, window), None, deep, _keeps_shape(orientation, decoded))


def _picture_of(raster: Raster, window: Window | None) -> DecodedImage:
    values = raster.values if raster.palette is None else raster.palette[raster.values]
    if values.ndim == 3:  # Without alpha.
        values = values[..., 0] if values.shape[2] == 2 else values[..., :3]
    values = values * np.uint8(255) if values.dtype == bool else values
    pixels = to_8_bits(values, window)
    image = array_to_rgb(~pixels if raster.white_is_zero else pixels)
    return DecodedImage(image, None, values.dtype != np.uint8, _keeps_shape(raster.orientation, image))


def _keeps_shape(orientation: int, image: Image.Image) -> bool:
    return orientation > 1 and (orientation < 5 or image.width == image.height)


def to_rgb(image: Image.Image, window: Window | None = None) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return array_to_rgb(np.asarray(image), window)
    if image.mode == "P":  # Pillow converts a palette with transparency only to RGBA.
        image = image.convert("RGBA")
    image = image if image.mode == "RGB" else image.convert("RGB")
    # No other window changes 8 bits, so the rest are spared the copies.
    return array_to_rgb(np.asarray(image), window) if window == "robust" else image


def array_to_rgb(pixels: np.ndarray, window: Window | None = None) -> Image.Image:
    """From grey or channel-last values of any type."""
    if not pixels.size or (pixels.ndim != 2 and pixels.shape[2:] not in ((1,), (3,), (4,))):
        raise UserError(
            f"An image array must be height × width or height × width × 3, not {pixels.shape}. "
            "Move any channels last."
        )
    pixels = to_8_bits(pixels[..., :3] if pixels.ndim == 3 else pixels, window)
    return to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
