"""Masks drawn over their images, in the L³Seg paper's colours."""

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

CORRECT, MISSED, EXTRA = (255, 255, 0), (255, 0, 0), (0, 255, 0)
_OPACITY = 0.45


def thumbnail(image: Image.Image, longest_side: int) -> Image.Image:
    """Pillow's own leaves no pixel of a thin strip."""
    scale = min(longest_side / max(image.size), 1)
    width, height = (max(round(side * scale), 1) for side in image.size)
    return image.resize((width, height), reducing_gap=2)


def draw_heat(image: Image.Image, values: Float[np.ndarray, "h w"]) -> Image.Image:
    """A map from 0 to 1 over `image`, from blue through green to red."""
    scaled = np.asarray(Image.fromarray(values).resize(image.size, Image.Resampling.BILINEAR))
    colours = np.clip(1.5 - np.abs(4 * scaled[..., None] - np.array([3, 2, 1])), 0, 1)
    return Image.blend(image, Image.fromarray((255 * colours).astype(np.uint8)), _OPACITY)


def draw_overlay(
    image: Image.Image, prediction: Bool[np.ndarray, "h w"], truth: Bool[np.ndarray, "h w"] | None = None
) -> Image.Image:
    """The masks are scaled to `image`. Without a `truth`, the whole prediction is yellow."""

    def scaled(mask: Bool[np.ndarray, "h w"]) -> Bool[np.ndarray, "y x"]:
        return np.asarray(Image.fromarray(mask).resize(image.size, Image.Resampling.NEAREST))

    predicted = scaled(prediction)
    true = predicted if truth is None else scaled(truth)
    pixels = np.array(image)
    for region, colour in (
        (predicted & true, CORRECT),
        (true & ~predicted, MISSED),
        (predicted & ~true, EXTRA),
    ):
        pixels[region] = (1 - _OPACITY) * pixels[region] + _OPACITY * np.array(colour)
    return Image.fromarray(pixels)
