"""Mask files as booleans."""

import numpy as np
from etils import epath
from jaxtyping import Bool, Int, Shaped
from PIL import Image, ImageColor

from medseg_jax.data.formats.images import (
    Spacing,
    deep_colours,
    is_dicom,
    is_volume,
    open_upright,
    read_content,
)
from medseg_jax.errors import UserError

# How far JPEG noise strays from a label's value, as a share of the brightest value.
_NOISE = 0.06
_NEARLY_WHITE = 255 * (1 - _NOISE)
# A mask with no more values than this has soft edges only a pixel or two wide.
_FEW_VALUES = 8


def read_mask_file(
    path: epath.Path, label: str | None = None
) -> tuple[Bool[np.ndarray, "*slices h w"], Spacing | None]:
    """Where a file of any kind has `label` (a value or a colour) or, with none given, its only label."""
    if is_volume(path):
        from medseg_jax.data.formats.nifti import read_volume

        values, geometry = read_volume(path)
        return select_voxels(values, path, label), geometry.spacing
    if is_dicom(path):
        from medseg_jax.data.formats.dicom import read_stored_values

        values, spacing = read_stored_values(path)
        return select_values(values, path, label), spacing
    return decode_mask(read_content(path), path, label), None


def read_mask(path: epath.Path, label: str | None = None) -> Bool[np.ndarray, "*slices h w"]:
    return read_mask_file(path, label)[0]


def decode_mask(content: bytes, path: epath.Path, label: str | None) -> Bool[np.ndarray, "h w"]:
    image = open_upright(content, path)
    # Pillow keeps the high byte of 16-bit colours, in which labels such as 1 and 2 are black.
    if (colours := deep_colours(content, path, image)) is not None and colours[..., :3].max() <= 255:
        return select_values(colours[..., :3], path, label)
    return _select_pixels(image, path, label)


def mask_from_array(
    values: np.ndarray, name: epath.Path, label: str | None
) -> Bool[np.ndarray, "*slices h w"]:
    """Booleans are the mask, and fractions are cut at a half. `name` is for messages.

    Three axes are a volume's slices, unless the last is as short as a colour.
    """
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if not values.size or values.ndim not in (2, 3):
        raise UserError(f"{name} must be height × width, not {values.shape}.")
    is_colour = values.shape[2:] in ((3,), (4,))
    if values.dtype == bool:
        if is_colour and (values != values[..., :1]).any():
            raise UserError(f"{name} has a channel for each class. Give the one to score, or their argmax.")
        return values[..., 0] if is_colour else values
    if values.dtype.kind == "f" and (values != np.rint(values)).any():
        if not 0 <= values.min() <= values.max() <= 1:
            raise UserError(f"{name} holds neither labels nor probabilities from 0 to 1. Threshold it first.")
        return mask_from_array(values > 0.5, name, label)
    if is_colour and values.max() == 1 and (values.sum(-1) == 1).all():  # One-hot, with its background.
        return mask_from_array(values == 1, name, label)
    return (select_voxels if values.ndim == 3 and not is_colour else select_values)(values, name, label)


def select_voxels(
    values: Shaped[np.ndarray, "slices h w"], path: epath.Path, label: str | None
) -> Bool[np.ndarray, "slices h w"]:
    """A volume has no JPEG noise, so its labels are exact. Fractions up to 1 are a soft mask."""
    if values.dtype.kind == "f":  # Rescaling leaves labels a little off their whole numbers.
        values = np.rint(np.nan_to_num(values))
    if label is not None:
        if not label.isdecimal():
            raise UserError(f"{path} has numbers for labels, but data.label is {label!r}. Give a number.")
        return values == int(label)
    mask = values != 0
    if (found := values[mask]).size and found.min() != found.max():
        raise _several_labels(path, list(np.unique(found)[:, None]))
    return mask


def select_values(
    values: Shaped[np.ndarray, "h w *c"], path: epath.Path, label: str | None
) -> Bool[np.ndarray, "h w"]:
    """From an array of values or colours."""
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if values.ndim != 2 and values.shape[2:] not in ((3,), (4,)):
        raise UserError(f"The mask of {path} must be height × width, not {values.shape}.")
    kind = np.uint8 if values.ndim == 3 else np.float32 if values.dtype.kind == "f" else np.int32
    return _select_pixels(Image.fromarray(values.astype(kind)), path, label)


def _select_pixels(image: Image.Image, path: epath.Path, label: str | None) -> Bool[np.ndarray, "h w"]:
    wanted = None if label is None else _parse_label(label)
    pixels = _pixels(image, wanted)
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
        from scipy import ndimage  # Slow to import, and few masks get this far.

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


def _pixels(image: Image.Image, wanted: Int[np.ndarray, "_"] | None) -> Int[np.ndarray, "h w c"]:
    """One channel for values and palette indices, three for colours.

    With a `wanted` label, a file that holds only one keeps its value, as do those that hold several.
    """
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image))
        soft = wanted is None and image.mode == "F" and values.max() <= 1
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
        if wanted is None and (opaque == opaque[0]).all():
            return alpha
    if image.mode == "P" and (wanted is None or len(wanted) == 1):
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
    return UserError(f"{path} has several labels ({', '.join(names)}). Choose one with `data.label=...`")
