"""Image files as upright 8-bit RGB."""

import io
import warnings

import numpy as np
from etils import epath
from jaxtyping import Shaped, UInt8
from PIL import Image, ImageOps

from medseg_jax.errors import UserError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
MAX_PIXELS = 100_000_000
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")
_BIT_DEPTHS = (8, 10, 12, 14, 16)


def is_image(path: epath.Path) -> bool:
    """Hidden files, such as the `._scan.png` that macOS leaves on shared disks, are not."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def open_upright(path: epath.Path) -> Image.Image:
    """The decoded file in its own mode, turned as its EXIF says."""
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    too_large = f"{path} has more than {MAX_PIXELS // 10**6} megapixels. Scale it down or cut it into tiles."
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(path.read_bytes()), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise UserError(too_large)
        # A JPEG's further frames are previews.
        if image.format in ("PNG", "TIFF") and getattr(image, "is_animated", False):
            raise UserError(f"{path} holds several frames. Save each as a file of its own.")
        ImageOps.exif_transpose(image, in_place=True)
        return image
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{path} is not a PNG, JPEG, TIFF or BMP image.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({error}). Replace or remove it.") from error


def read_image(path: epath.Path) -> Image.Image:
    return to_rgb(open_upright(path))


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(to_8_bits(np.asarray(image)))
    elif image.mode == "P":  # Pillow converts a palette with transparency only to RGBA.
        image = image.convert("RGBA")
    return image.convert("RGB")


def to_8_bits(values: Shaped[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    """Integers are scaled from the smallest bit depth that holds them; anything else from its own range."""
    low, high = 0.0, None
    if values.dtype.kind in "iu" and values.min() >= 0:
        high = next((2.0**bits - 1 for bits in _BIT_DEPTHS if values.max() < 2**bits), None)
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    if high is None:
        low, high = float(values.min()), float(values.max())
    return np.rint((values - low) * (255 / (high - low or 1))).astype(np.uint8)
