"""TIFF files of one image, by tifffile."""

import io
import logging
import math
import operator

import numpy as np
import tifffile
from etils import epath
from jaxtyping import Shaped
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from medseg_jax.data.formats.decoded import Raster, limit_size, several_frames, upright
from medseg_jax.errors import UserError

_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_FAX = (COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4)
_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_PILLOW_MODES: dict[int, str] = {
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
}

# It remarks on every odd tag.
tifffile.logger().addHandler(logging.NullHandler())


def decode_tiff(content: bytes, path: epath.Path) -> Raster:
    # OME's metadata would have tifffile open the other files that it names.
    with tifffile.TiffFile(io.BytesIO(content), is_ome=False) as file:
        series = _only_image(file, path)
        page = series.keyframe
        # Newer versions of tifffile fill in what is missing with black.
        if any(end > len(content) for end in map(operator.add, page.dataoffsets, page.databytecounts)):
            raise ValueError("it is cut short")
        values = _channels_last(series, path)
        orientation = page.tags.valueof("Orientation", 1)
        if page.photometric == PHOTOMETRIC.PALETTE:
            return upright(Raster(_indices(values), _palette(np.asarray(page.colormap))), orientation)
    values, white_is_zero = _colours(values, page, path), page.photometric == PHOTOMETRIC.MINISWHITE
    # A fax holds a drawing, never somebody's array, so what it shows is what it means.
    if white_is_zero and page.compression in _FAX:
        values, white_is_zero = ~values, False
    return upright(Raster(values, lossy=page.compression in _JPEG, white_is_zero=white_is_zero), orientation)


def _only_image(file: tifffile.TiffFile, path: epath.Path) -> tifffile.TiffPageSeries:
    """The largest. Thumbnails and a pyramid's levels are marked as such, or are half its size at most."""
    images = [series for series in file.series if not series.keyframe.is_mask]
    if not images:
        raise UserError(f"{path} holds no image. Replace or remove it.")
    largest = max(images, key=lambda series: series.keyframe.imagewidth * series.keyframe.imagelength)
    height, width = largest.keyframe.imagelength, largest.keyframe.imagewidth
    for page in (series.keyframe for series in images if series is not largest):
        if not page.is_reduced and (2 * page.imagelength > height + 1 or 2 * page.imagewidth > width + 1):
            raise several_frames(path)
    return largest


def _channels_last(series: tifffile.TiffPageSeries, path: epath.Path) -> Shaped[np.ndarray, "h w c"]:
    page = series.keyframe
    planes, _, height, width, channels = page.shaped
    if series.size != planes * height * width * channels:
        # tifffile writes a colour array of most types as a grey page for each row.
        if series.kind != "shaped" or series.shape[1:] not in ((height, 3), (height, 4)):
            raise several_frames(path)
        height, width, channels = series.shape
    limit_size(path, height, width)
    if planes * channels > 4:
        raise _several_channels(path, planes * channels)
    if page.is_tiled:
        limit_size(path, *[math.sqrt(page.tiledepth * page.tilelength * page.tilewidth)] * 2)
    if series.dtype.kind not in "biuf":
        raise UserError(f"{path} holds no grey values. Save it with real numbers.")
    values = series.asarray(maxworkers=1).reshape(planes, height, width, channels)
    return np.moveaxis(values, 0, -1).reshape(height, width, -1)


def _colours(
    values: Shaped[np.ndarray, "h w c"], page: tifffile.TiffPage, path: epath.Path
) -> Shaped[np.ndarray, "h w *d"]:
    """As grey or RGB, with or without alpha."""
    kind, channels = page.photometric, values.shape[-1]
    if kind == PHOTOMETRIC.YCBCR and page.compression in _JPEG:  # The JPEG decoder has made it RGB.
        return values
    if kind in _PILLOW_MODES and values.dtype == np.uint8:
        image = Image.frombytes(_PILLOW_MODES[kind], values.shape[1::-1], values.tobytes())
        return np.asarray(image.convert("RGB"))
    if kind not in (*_GREY, PHOTOMETRIC.RGB):
        raise UserError(f"{path} is neither grey nor RGB. Save it as one of them.")
    if page.bitspersample in (2, 4):
        values = values * np.uint8(255 // (2**page.bitspersample - 1))
    # Three channels are RGB even where the file calls them grey, as CVC-ClinicDB's do.
    if channels in (1, 3):
        return values[..., 0] if channels == 1 else values
    extra = page.extrasamples[-1] if page.extrasamples else EXTRASAMPLE.UNASSALPHA
    if extra == EXTRASAMPLE.ASSOCALPHA and channels == 4 and values.dtype == np.uint8:
        return np.asarray(Image.frombytes("RGBA", values.shape[1::-1], values.tobytes(), "raw", "RGBa"))
    if extra in _ALPHA:
        return values
    if kind in _GREY:
        raise _several_channels(path, channels)
    return values[..., :3]


def _indices(values: Shaped[np.ndarray, "h w c"]) -> Shaped[np.ndarray, "h w"]:
    return values[..., 0].astype(np.uint8) if values.dtype == bool else values[..., 0]


def _palette(colours: Shaped[np.ndarray, "3 n"]) -> Shaped[np.ndarray, "n 4"]:
    # The entries should have 16 bits, but some programs write 8.
    colours = colours >> 8 if colours.max() > 255 else colours
    return np.pad(colours.T.astype(np.uint8), ((0, 0), (0, 1)), constant_values=255)


def _several_channels(path: epath.Path, count: int) -> UserError:
    return UserError(
        f"{path} has {count} channels, which are not colours. Save one of them, or three as RGB."
    )
