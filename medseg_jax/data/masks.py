"""Mask files as booleans."""

import numpy as np
from etils import epath
from jaxtyping import Bool, Int
from PIL import Image, ImageColor

from medseg_jax.data.case import Case
from medseg_jax.data.images import open_upright
from medseg_jax.errors import UserError

# Up to this many distinct values, each is a label. With more, they are compression noise or soft edges.
_MAX_EXACT_VALUES = 8
# How far noise strays from a label's value, as a share of the brightest value.
_NOISE = 0.06


def read_truth(case: Case, size: tuple[int, int]) -> Bool[np.ndarray, "h w"]:
    """The union of a case's masks, which must have its image's `size`, as width and height."""
    truth = np.zeros(size[::-1], bool)
    for path in case.masks:
        mask = read_mask(path, case.label)
        if mask.shape != truth.shape:
            raise UserError(
                f"{path} is {mask.shape[1]} × {mask.shape[0]} pixels, but its image {case.image} is "
                f"{size[0]} × {size[1]}. Save both at one size and orientation."
            )
        truth |= mask
    return truth


def read_mask(path: epath.Path, label: str | None = None) -> Bool[np.ndarray, "h w"]:
    """Where the mask has `label` (a value or a colour) or, with none given, its only label."""
    image = open_upright(path)
    wanted = None if label is None else _parse_label(label)
    pixels = _pixels(image, as_colours=wanted is not None and len(wanted) == 3)
    values = _exact_values(pixels, image)
    if wanted is not None:
        distance = _distance(pixels, wanted)
        if values is not None:
            return distance == 0
        # Pure colours lie far apart, so their soft edges can be cut half-way.
        return distance < 128 if len(wanted) == 3 and set(wanted) <= {0, 255} else distance <= 255 * _NOISE
    if values is not None:
        labels = [value for value in values if value.any()]
        if len(labels) > 1:
            raise _several_labels(path, labels)
        return _distance(pixels, np.zeros(1)) > 0

    brightness = pixels.max(-1)
    foreground = brightness > brightness.max() / 2
    colour, noise = np.median(pixels[foreground], axis=0), max(_NOISE * brightness.max(), 0.5)
    # Noise and soft edges never fill a flat patch that is neither background nor the label.
    stray = _flat(pixels, noise / 4) & (brightness > noise) & (_distance(pixels, colour) > noise)
    if stray.any():
        raise _several_labels(path, [colour, pixels[stray][0]])
    return foreground


def _parse_label(label: str) -> Int[np.ndarray, "c"]:
    try:
        return np.array([int(label)] if label.isdecimal() else ImageColor.getrgb(label)[:3])
    except ValueError:
        raise UserError(
            f"data.label is {label!r}. Give a pixel value, or a colour such as #0000ff."
        ) from None


def _pixels(image: Image.Image, as_colours: bool) -> Int[np.ndarray, "h w c"]:
    """One channel for values and palette indices, three for colours."""
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image))
        soft = image.mode == "F" and values.max() <= 1
        return np.rint(values * 255 if soft else values).astype(np.int32)[..., None]
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L"), np.int16)[..., None]

    rgba = np.asarray(image.convert("RGBA"), np.int16)
    colours, alpha = rgba[..., :3], rgba[..., 3:]
    if alpha.min() == 0 < alpha.max():  # Drawn on a transparent layer, in any colour, black included.
        colours = colours * (alpha > 0)
        opaque = colours[alpha[..., 0] > 0]
        if (opaque == opaque[0]).all() and not as_colours:
            return alpha
    if image.mode == "P" and not as_colours:
        indices = np.asarray(image, np.int16)[..., None]
        # Label maps keep the background at index 0; an image editor may put black anywhere.
        if not (indices.any(-1) & ~colours.any(-1)).any() or not colours.any():
            return indices
    return colours[..., :1] if (colours == colours[..., :1]).all() else colours


def _exact_values(pixels: Int[np.ndarray, "h w c"], image: Image.Image) -> Int[np.ndarray, "n c"] | None:
    """The distinct pixel values, if they are few enough to be labels."""
    if image.format == "JPEG" and pixels.max() > _MAX_EXACT_VALUES:
        return None
    # Every value starts a run somewhere, and masks have few runs.
    flat = pixels.reshape(-1, pixels.shape[-1])
    values = np.unique(flat[np.r_[True, (flat[1:] != flat[:-1]).any(-1)]], axis=0)
    is_index_map = pixels.shape[-1] == 1 and values.max() < 128
    return values if len(values) <= _MAX_EXACT_VALUES or is_index_map else None


def _distance(pixels: Int[np.ndarray, "h w c"], value: np.ndarray) -> Int[np.ndarray, "h w"]:
    return np.abs(pixels - np.rint(value).astype(np.int32)).max(-1)


def _flat(pixels: Int[np.ndarray, "h w c"], tolerance: float) -> Bool[np.ndarray, "h w"]:
    """Pixels within `tolerance` of those two steps away on all four sides."""
    flat = np.zeros(pixels.shape[:2], bool)
    centre = pixels[2:-2, 2:-2]
    neighbours = (pixels[:-4, 2:-2], pixels[4:, 2:-2], pixels[2:-2, :-4], pixels[2:-2, 4:])
    flat[2:-2, 2:-2] = np.all([np.abs(n - centre).max(-1) <= tolerance for n in neighbours], axis=0)
    return flat


def _several_labels(path: epath.Path, labels: list[np.ndarray]) -> UserError:
    names = [str(int(v[0])) if len(v) == 1 else "#" + bytes(map(int, v)).hex() for v in labels[:8]]
    return UserError(f"{path} has several labels ({', '.join(names)}). Choose one with --set data.label=...")
