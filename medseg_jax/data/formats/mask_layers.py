"""Whatever holds a mask, as one integer per pixel: palettes, transparency and fractions are settled here."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Int, Shaped
from PIL import Image

from medseg_jax.data.formats.decoded import Raster
from medseg_jax.data.formats.images import Spacing, is_dicom, is_volume, read_content
from medseg_jax.data.formats.labels import BACKGROUND, VISIBLE, WHITE, distinct, pack
from medseg_jax.data.formats.pictures import as_array
from medseg_jax.data.formats.rasters import decode_raster, naming_damage, raster_of
from medseg_jax.data.formats.soft_edges import is_soft
from medseg_jax.errors import UserError

# How far past its range cubic resizing can throw a value, as a share of that range.
_OVERSHOOT = 0.3
_ON_OR_OFF: Mapping[int, tuple[int, ...]] = {WHITE: (1,)}


@dataclasses.dataclass(frozen=True)
class Layer:
    """`values` are labels, as `formats.labels` packs them, and `aliases` are other names for some.

    `full_scale` is the value that a probability of 1 would have. `is_cut` says that fractions were cut at a
    half, and `is_final` that the values are the mask whatever label is asked for. `path` is for messages.
    `classes` are those fractions times 255, where they are class numbers that `ToTensor` has divided.
    """

    path: epath.Path
    values: Int[np.ndarray, "*slices h w"]
    aliases: Mapping[int, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    full_scale: int = WHITE
    is_cut: bool = False
    is_final: bool = False
    lossy: bool = False
    turned: bool = False
    spacing: Spacing | None = None
    classes: Int[np.ndarray, "*slices h w"] | None = None

    def but(self, **changes: Any) -> "Layer":
        return dataclasses.replace(self, **changes)

    def names_of(self, label: int) -> set[int]:
        return {label, *self.aliases.get(label, ())}


def read_layer(path: epath.Path) -> Layer:
    if is_volume(path):
        from medseg_jax.data.formats.nifti import read_volume

        values, geometry = read_volume(path)
        return layer_of_numbers(values, path).but(spacing=geometry.spacing)
    if is_dicom(path):
        from medseg_jax.data.formats.dicom import read_stored_values

        values, spacing = read_stored_values(path)
        return _of_raster(Raster(values), path).but(spacing=spacing)
    return layer_of(read_content(path), path)


def layer_of(mask: Any, name: epath.Path) -> Layer:
    """From a file's bytes, a Pillow image or an array.

    An array's three axes are a volume's slices, unless the last is as short as a colour.
    """
    if isinstance(mask, bytes):
        return _of_raster(decode_raster(mask, name), name)
    if isinstance(mask, Image.Image):
        with naming_damage(name):
            return _of_raster(raster_of(mask), name)
    values = as_array(mask, str(name))
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if not values.size or values.ndim not in (2, 3):
        raise UserError(f"{name} must be height × width, not {values.shape}.")
    if values.shape[2:] in ((3,), (4,)):
        numbers = layer_of_numbers(values, name)
        is_binary = values.dtype == bool or numbers.is_cut
        one_hot = numbers.values.max() == 1 and (numbers.values.sum(-1) == 1).all()
        if not (is_binary or one_hot):
            return _of_raster(Raster(values), name)
        if (numbers.values != numbers.values[..., :1]).any():
            raise UserError(f"{name} has a channel for each class. Give the one to score, or their argmax.")
        values = values[..., 0]
    layer = layer_of_numbers(values, name)
    return layer.but(is_final=values.dtype == bool or layer.is_cut)


def layer_of_numbers(values: Shaped[np.ndarray, "..."], path: epath.Path) -> Layer:
    """Each number is a pixel's: the array has no channels."""
    if values.dtype == bool:
        return Layer(path, values * np.uint8(WHITE), _ON_OR_OFF)
    if values.dtype.kind != "f":
        # A 16-bit file may hold an 8-bit mask, and a wider type has no scale of its own.
        peak = values.max()
        is_deep = peak > WHITE or (values.dtype == np.uint16 and peak != WHITE)
        return Layer(path, values, full_scale=2**16 - 1 if is_deep else WHITE)
    found = np.nan_to_num(distinct(values), posinf=np.inf, neginf=-np.inf)
    values = values if np.isfinite(values).all() else np.nan_to_num(values)
    low, peak = float(found.min()), float(found.max())
    scale = 1 if peak <= 1 + _OVERSHOOT else WHITE
    # Rescaling leaves labels a little off their whole numbers.
    is_whole = max(-low, peak) < 2**30 and np.abs(found - np.rint(found)).max() <= min(scale / 1000, 0.05)
    if not is_whole:
        if low < -_OVERSHOOT * scale or (scale == WHITE and abs(peak / WHITE - 1) > _OVERSHOOT):
            raise UserError(
                f"{path} holds neither labels nor probabilities from 0 to 1. Threshold it first, and resize "
                "labels by nearest neighbour."
            )
        if scale == 1:
            cut = Layer(path, (values > 0.5) * np.uint8(WHITE), _ON_OR_OFF, full_scale=1, is_cut=True)
            numbers = found[found != 1].astype(np.float32) * WHITE
            are_classes = np.abs(numbers - np.rint(numbers).clip(0, VISIBLE - 1)).max() < 0.01
            return cut.but(classes=np.rint(values * WHITE).astype(np.uint8)) if are_classes else cut
        values = values.clip(0, WHITE)
    full_scale = 2**16 - 1 if is_whole and peak > WHITE else scale
    return Layer(path, np.rint(values).astype(np.int32), full_scale=full_scale)


def _of_raster(raster: Raster, path: epath.Path) -> Layer:
    if raster.palette is not None:
        layer = _of_palette(raster.values, raster.palette, path)
    elif raster.values.ndim == 2:
        layer = layer_of_numbers(raster.values, path)
    else:
        layer = _of_channels(np.ascontiguousarray(np.moveaxis(raster.values, -1, 0)), path)
    return layer.but(lossy=raster.lossy, turned=raster.orientation > 1)


def _of_channels(channels: Shaped[np.ndarray, "c h w"], path: epath.Path) -> Layer:
    if len(channels) in (2, 4):
        channels, alpha = channels[:-1], channels[-1]
        is_even = (channels == channels[:, :1, :1]).all()
        # Where the background is opaque, the colours are the mask, though one of them is transparent.
        has_background = not is_even and alpha[[0, -1]].all() and alpha[:, [0, -1]].all()
        if not alpha.any() and is_even:  # An empty transparent layer.
            channels = np.zeros_like(channels)
        elif alpha.min() == 0 < alpha.max() and not has_background:
            return _of_drawing(channels, alpha, path)
    if (channels == channels[0]).all():
        return layer_of_numbers(channels[0], path)
    layer = layer_of_numbers(channels, path)
    if layer.full_scale == 1:  # Colours from 0 to 1.
        return Layer(path, pack(np.rint(np.nan_to_num(channels).clip(0, 1) * WHITE).astype(np.uint8)))
    return Layer(path, pack(layer.values >> 8 if layer.values.max() > WHITE else layer.values))


def _of_drawing(
    channels: Shaped[np.ndarray, "c h w"], alpha: Shaped[np.ndarray, "h w"], path: epath.Path
) -> Layer:
    """On a transparent layer. With one ink, which may be black, opacity is the mask."""
    inks, solid = channels[:, alpha > alpha.max() / 8], alpha > alpha.max() / 2
    # Blending leaves a faint pixel's colour a little off.
    if np.ptp(inks.astype(np.float32), axis=1).max() > inks.max() / 16:
        return _of_channels(channels * (alpha > 0), path)
    if not inks.any():
        return Layer(path, solid * np.uint8(WHITE), {WHITE: (BACKGROUND, 1)})
    ink = channels.reshape(len(channels), -1)[:, alpha.argmax()]
    return _of_channels(ink[:, None, None] * solid, path)


def _of_palette(indices: Int[np.ndarray, "h w"], palette: Int[np.ndarray, "n 4"], path: epath.Path) -> Layer:
    """A label goes by its index and by its colour, unless the indices are only an encoder's."""
    used = distinct(indices)
    if used[-1] >= len(palette):
        return Layer(path, indices)
    entries, shown = palette[used], _of_channels(palette.T[:, indices], path)
    colours = pack(entries[:, :3].T) * (entries[:, 3] > 0)
    drawn = colours[colours != BACKGROUND]
    if not drawn.size and not shown.values.any():  # Labels that were given no colours.
        return Layer(path, indices)
    # Label maps keep the background at index 0. An image editor may put black anywhere, and blends too.
    if not colours[used > 0].all() or is_soft(shown.values, distinct(shown.values)):
        return shown
    pairs = list(zip(used.tolist(), colours.tolist(), strict=True))
    # An empty map shows only its background, so its other colours are asked too.
    is_coloured = (colours if used[-1] else pack(palette[:, :3].T)).max() > WHITE
    if is_coloured or len(set(drawn)) < len(drawn):
        return Layer(path, indices, {index: (colour,) for index, colour in pairs})
    # GIF renumbers greys, and dark ones are themselves the labels.
    return shown.but(aliases={grey: (index,) for index, grey in pairs if grey >= VISIBLE and index})
