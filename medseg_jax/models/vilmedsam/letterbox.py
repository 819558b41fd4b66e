"""How SAM and CLIP see an image."""

import dataclasses
import math

import numpy as np
from jaxtyping import Bool, Float, Shaped, UInt8
from PIL import Image

from medseg_jax.data.batch import Arrays
from medseg_jax.data.formats.images import MAX_PIXELS
from medseg_jax.data.preprocessing import Stretch

CLIP_SIDE = 224
# Left, top, right and bottom, in pixels.
Box = tuple[float, float, float, float]


@dataclasses.dataclass(frozen=True)
class Letterbox:
    """SAM's way: the longest side to `size`, padded right and below. Maps have a value per `patch`.

    `valid` is 1 where the image counts and 0 where it is set to zero after normalising.
    `as_authors` reverses the colours and lets the black padding count, as the released code does.
    """

    size: int
    patch: int
    as_authors: bool

    def layout(self) -> dict[str, tuple[tuple[int, ...], type]]:
        grid = self.size // self.patch
        return {
            "image": ((self.size, self.size, 3), np.uint8),
            "valid": ((self.size, self.size), np.uint8),
            "clip_image": ((CLIP_SIDE, CLIP_SIDE, 3), np.uint8),
            "shape": ((2,), np.int32),
            "given_map": ((grid, grid), np.float32),
            "mask": ((self.size, self.size), np.uint8),
        }

    def inputs(self, image: Image.Image, attribution: Image.Image | None) -> Arrays:
        """`given_map` is NaN without a ready-made `attribution`."""
        height, width = self.extent(image.height, image.width)
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        colours = self._pad(pixels[..., ::-1] if self.as_authors else pixels)
        valid = self._pad(np.ones((height, width), np.uint8)) | np.uint8(self.as_authors)

        given = np.full(self.layout()["given_map"][0], np.nan, np.float32)
        if attribution is not None:
            resized = attribution.convert("L").resize((width, height), Image.Resampling.BILINEAR)
            given = self.map_on_grid(np.asarray(resized), (0, 0, width, height), image.height, image.width)
        return {
            "image": colours,
            "valid": valid,
            "clip_image": clip_square(image),
            "shape": np.array([image.height, image.width], np.int32),
            "given_map": given,
        }

    def target(self, mask: Bool[np.ndarray, "h w"]) -> UInt8[np.ndarray, "y x"]:
        height, width = self.extent(*mask.shape)
        return self._pad(
            np.array(Image.fromarray(mask).resize((width, height), Image.Resampling.NEAREST), np.uint8)
        )

    def restore(self, logits: Float[np.ndarray, "y x"], height: int, width: int) -> Float[np.ndarray, "h w"]:
        rows, columns = self.extent(height, width)
        return Stretch(self.size).restore(logits[:rows, :columns], height, width)

    def extent(self, height: int, width: int) -> tuple[int, int]:
        scale = self.size / max(height, width)
        return max(int(height * scale + 0.5), 1), max(int(width * scale + 0.5), 1)

    def map_on_grid(
        self, values: Shaped[np.ndarray, "y x"], box: Box, height: int, width: int
    ) -> Float[np.ndarray, "g g"]:
        """The part of a map inside `box`, which covers an image of this size, at the patches' centres.

        That is what resizing it like the image, padding it and scaling it down without antialiasing gives.
        """
        (left, top, right, bottom), (rows, columns) = box, self.extent(height, width)
        centres = (np.arange(self.size // self.patch) + 0.5) * self.patch

        def weights(start: float, stop: float, extent: int, length: int) -> Float[np.ndarray, "g length"]:
            # Each centre lies between two pixels of the padded image; those in the padding are zero.
            pixels = centres + np.array([[-0.5], [0.5]])
            positions = np.clip(start + pixels * (stop - start) / extent - 0.5, 0, length - 1)
            hats = np.maximum(0, 1 - np.abs(positions[..., None] - np.arange(length)))
            return (hats * (pixels < extent)[..., None]).mean(0, dtype=np.float32)

        return (
            weights(top, bottom, rows, len(values))
            @ values
            @ weights(left, right, columns, values.shape[1]).T
        )

    def _pad(self, pixels: np.ndarray) -> np.ndarray:
        return np.pad(
            pixels, [(0, self.size - side) for side in pixels.shape[:2]] + [(0, 0)] * (pixels.ndim - 2)
        )


def clip_square(image: Image.Image) -> UInt8[np.ndarray, "s s 3"]:
    """CLIP's view: the image in the centre of a black square."""
    side = max(image.size)
    if side * side > MAX_PIXELS:  # A long strip would otherwise need a vast canvas.
        return clip_square(image.reduce(math.ceil(side / math.sqrt(MAX_PIXELS)) + 1))
    square = Image.new("RGB", (side, side))
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return np.asarray(square.resize((CLIP_SIDE, CLIP_SIDE), Image.Resampling.BICUBIC))


def box_in_square(height: int, width: int, side: int) -> Box:
    """Where an image of this size lies in its `clip_square`, when that is `side` pixels wide."""
    longest = max(height, width)
    left, top = (longest - width) // 2, (longest - height) // 2
    return (
        left * side / longest,
        top * side / longest,
        (left + width) * side / longest,
        (top + height) * side / longest,
    )


def unpad_map(
    square_map: Float[np.ndarray, "s s"], height: int, width: int, size: tuple[int, int]
) -> Float[np.ndarray, "y x"]:
    """The part of a map that covers an image of this height and width, resized to `size`."""
    box = box_in_square(height, width, len(square_map))
    return np.asarray(Image.fromarray(square_map).resize(size, Image.Resampling.BILINEAR, box))
