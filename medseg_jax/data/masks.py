"""Mask files as booleans."""

import numpy as np
from etils import epath
from jaxtyping import Bool, Int
from PIL import Image, ImageColor
from scipy import ndimage

from medseg_jax.data.case import Case
from medseg_jax.data.images import open_upright
from medseg_jax.errors import UserError

# How far JPEG noise strays from a label's value, as a share of the brightest value.
_NOISE = 0.06
_NEARLY_WHITE = 255 * (1 - _NOISE)
# A mask with no more values than this has soft edges only a pixel or two wide.
_FEW_VALUES = 8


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
    if wanted is None:
        return _only_label(path, pixels, image.format == "JPEG")

    distance = _distance(pixels, wanted)
    if not _is_noisy(pixels, image.format == "JPEG") or (
        image.format != "JPEG" and wanted.max() < _NEARLY_WHITE
    ):
        return distance == 0
    # Pure colours lie far apart, so their soft edges can be cut half-way.
    return distance < 128 if len(wanted) == 3 and set(wanted) <= {0, 255} else distance <= 255 * _NOISE


def _only_label(path: epath.Path, pixels: Int[np.ndarray, "h w c"], lossy: bool) -> Bool[np.ndarray, "h w"]:
    """All but the background, once noise and soft edges have been told from a second label."""
    brightness = np.abs(pixels).max(-1)
    peak, noisy = brightness.max(), _is_noisy(pixels, lossy)
    labels = [] if noisy else [value for value in _distinct(pixels) if value.any()]
    if not noisy and len(labels) <= 1:
        return brightness > 0
    if not noisy and peak < 128:
        raise _several_labels(path, labels)

    noise = _NOISE * peak if noisy else 0
    colour = np.median(pixels[brightness >= peak - noise], axis=0)
    distance = _distance(pixels, colour)
    # Noise and soft edges never fill a flat patch.
    suspect = _flat(pixels, noise / 4)
    if not noisy and len(labels) < _FEW_VALUES:
        other_hue = np.abs(pixels - colour * (brightness / peak)[..., None]).max(-1) > _NOISE * peak
        suspect |= other_hue | ~ndimage.binary_dilation(distance == 0, np.ones((5, 5)))
    if (stray := suspect & (brightness > noise) & (distance > noise)).any():
        raise _several_labels(path, labels if 0 < len(labels) < _FEW_VALUES else [colour, pixels[stray][0]])
    return brightness > peak / 2


def _parse_label(label: str) -> Int[np.ndarray, "c"]:
    # The green of masks is what the web calls lime.
    label = "lime" if label.lower() == "green" else label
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
    if not alpha.any() and (colours == colours[0, 0]).all():  # An empty transparent layer.
        return alpha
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


def _is_noisy(pixels: Int[np.ndarray, "h w c"], lossy: bool) -> bool:
    """Whether it is a JPEG or was one once, which scatters the values just below 255."""
    if lossy:
        return bool(pixels.max() > _FEW_VALUES)
    brightness = pixels.max(-1)
    return brightness.max() <= 255 and len(np.unique(brightness[brightness >= _NEARLY_WHITE])) > 2


def _distinct(pixels: Int[np.ndarray, "h w c"]) -> Int[np.ndarray, "n c"]:
    # Every value starts a run somewhere, and masks have few runs.
    flat = pixels.reshape(-1, pixels.shape[-1])
    return np.unique(flat[np.r_[True, (flat[1:] != flat[:-1]).any(-1)]], axis=0)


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
