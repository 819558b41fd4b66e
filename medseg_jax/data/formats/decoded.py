"""What the decoders of flat images give, and how large an image may be."""

from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Shaped, UInt8

from medseg_jax.errors import UserError

MAX_PIXELS = 100_000_000
MAX_SIDE = 65_500
# The longer side over the shorter.
MAX_ASPECT = 1000


class Raster(NamedTuple):
    """`values` are upright, in the file's own type and numbers. Greys of 2 or 4 bits are widened to 8.

    Two channels are grey and alpha, three RGB and four RGBA. With a `palette`, the values index it.
    `lossy` says JPEG-compressed, `orientation` is the tag that was applied, and `white_is_zero` says that
    viewers show the values inverted.
    """

    values: Shaped[np.ndarray, "h w *c"]
    palette: UInt8[np.ndarray, "n 4"] | None = None
    lossy: bool = False
    white_is_zero: bool = False
    orientation: int = 1


def limit_size(path: epath.Path, height: float, width: float) -> None:
    if height * width > MAX_PIXELS:
        raise UserError(
            f"{path} has more than {MAX_PIXELS // 10**6} megapixels. Scale it down or cut it into tiles."
        )
    if max(height, width) > min(MAX_SIDE, MAX_ASPECT * min(height, width)):
        raise UserError(
            f"{path} is {width} × {height} pixels, but a side may be at most {MAX_SIDE:,} pixels and "
            f"{MAX_ASPECT:,} times the other. Cut it into tiles, or remove it."
        )


def several_frames(path: epath.Path) -> UserError:
    return UserError(f"{path} holds several frames. Save each as a file of its own.")


def upright(raster: Raster, orientation: int) -> Raster:
    """Turned as an `orientation` of EXIF or TIFF says."""
    if orientation not in range(2, 9):
        return raster
    values = raster.values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else raster.values
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    values = values[:, ::-1] if orientation in (2, 3, 6, 7) else values
    return raster._replace(values=values, orientation=orientation)
