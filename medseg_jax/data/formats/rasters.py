"""The numbers in a PNG, JPEG, TIFF, BMP or GIF file, before they are read as a picture or as a mask."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
from etils import epath
from PIL import ExifTags, Image

from medseg_jax.data.formats.decoded import Raster, limit_size, several_frames, upright
from medseg_jax.errors import UserError

KINDS = "PNG, JPEG, TIFF, BMP, GIF, DICOM or NIfTI"
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# A PNG's bits and colour type where Pillow would keep only the high byte: RGB, grey with alpha, and RGBA.
_PNG_TYPE, _DEEP_COLOURS = slice(24, 26), (b"\x10\x02", b"\x10\x04", b"\x10\x06")
_PLAIN_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I", "F")


def decode_raster(content: bytes, path: epath.Path) -> Raster:
    """The `content` of the file at `path`."""
    with naming_damage(path):
        decoded = decode(content, path)
        return decoded if isinstance(decoded, Raster) else raster_of(decoded)


def decode(content: bytes, path: epath.Path) -> Raster | Image.Image:
    """What Pillow decodes stays its image, not yet turned, which spares pictures two copies."""
    if content.startswith(_TIFF_STARTS):
        from medseg_jax.data.formats.tiff import decode_tiff

        return decode_tiff(content, path)
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "BMP", "GIF"))
    limit_size(path, image.height, image.width)
    # A JPEG's further frames are previews.
    if image.format in ("PNG", "GIF") and getattr(image, "is_animated", False):
        raise several_frames(path)
    if image.format == "PNG" and content[_PNG_TYPE] in _DEEP_COLOURS:
        import imagecodecs

        orientation = orientation_of(image)
        return upright(Raster(imagecodecs.png_decode(content)), orientation)
    return image


@contextlib.contextmanager
def naming_damage(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Image.DecompressionBombError:
        limit_size(path, np.inf, np.inf)
        raise
    except Image.UnidentifiedImageError:
        raise UserError(f"{path} is not a {KINDS} image.") from None
    except Exception as error:  # The decoders raise many kinds for a damaged file, or damaged EXIF.
        raise UserError(f"{path} cannot be read ({error}). Replace or remove it.") from error


def raster_of(image: Image.Image) -> Raster:
    lossy, orientation = image.format in ("JPEG", "MPO"), orientation_of(image)
    if image.mode.partition(";")[0] not in _PLAIN_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    # Pillow's booleans are bytes of 0 and 255, which NumPy does not expect.
    values = np.asarray(image.convert("L")) > 0 if image.mode == "1" else np.asarray(image)
    values, palette = values.astype(values.dtype.newbyteorder("="), copy=False), None
    if image.mode == "P":
        entries = image.crop((0, 0, 256, 1))
        entries.putdata(range(256))
        palette = np.asarray(entries.convert("RGBA"))[0]
    elif (key := image.info.get("transparency")) is not None and image.mode not in ("LA", "RGBA"):
        white = True if values.dtype == bool else 255 if values.dtype == np.uint8 else 65535
        opaque = (np.atleast_3d(values) != np.array(key).astype(values.dtype)).any(-1)
        values = np.dstack([values, (opaque * white).astype(values.dtype)])
    return upright(Raster(values, palette, lossy), orientation)


def orientation_of(image: Image.Image) -> int:
    """From 1, which is upright, to 8."""
    # Pillow turns a TIFF, and drops the tag, as it loads one.
    image.load()
    tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(tag) if tag in range(1, 9) else 1
