"""Choosing a mask's target among its labels."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Bool, Int, Shaped

from medseg_jax.data.formats.labels import (
    BACKGROUND,
    VISIBLE,
    WHITE,
    distinct,
    is_colour,
    parse_labels,
    written,
)
from medseg_jax.data.formats.mask_layers import Layer, read_layer
from medseg_jax.data.formats.soft_edges import NOISE, harden, is_soft, leeway_of
from medseg_jax.errors import UserError

# A target that reaches this share of its image's border is taken for a background.
_WHOLE_BORDER = 0.98
_SMALLEST_SIDE = 16


class Labels(NamedTuple):
    """What one mask holds, for the rules that need the whole data set.

    `label` and `ignore` are what it was read with, and `others` every name of the labels that neither took.
    `only` is its label if it has just one, and `border` the share of the border that the target covers.
    `leeway` is how far off `only` may be, where it was told from noise or soft edges.
    """

    path: epath.Path
    label: str | None
    ignore: str | None
    has_target: bool
    others: frozenset[int]
    only: int | None
    border: float
    leeway: float = 0


class Mask(NamedTuple):
    truth: Bool[np.ndarray, "*slices h w"]
    ignored: Bool[np.ndarray, "*slices h w"] | None = None
    labels: Labels | None = None


def read_mask(path: epath.Path, label: str | None = None) -> Bool[np.ndarray, "*slices h w"]:
    return select(read_layer(path), label).truth


def select(layer: Layer, label: str | None, ignore: str | None = None) -> Mask:
    """Where it has one of `label`'s values or colours or, with none given, its only label."""
    # As a prediction, the same fractions would be faint probabilities.
    if layer.classes is not None:
        layer = Layer(layer.path, layer.classes.reshape(layer.values.shape))
    if layer.is_final:
        return Mask(layer.values != BACKGROUND)
    wanted, unwanted = parse_labels(label), parse_labels(ignore, "data.ignore")
    if both := wanted & unwanted:
        raise UserError(f"data.label and data.ignore both have {written(both)}. Take it out of one.")
    layer, found = with_exact_labels(layer, wanted | unwanted)
    # A white that is also 1, as in a file of one bit, is no border.
    ignored = [e for e in found if is_named(layer, e, unwanted) and not layer.names_of(e) >= {1, WHITE}]
    held = sorted(set(found) - {BACKGROUND, *ignored})
    if label is None and len(held) > 1:
        raise several_labels(layer, held)
    if len(wanted) == 3 and label and label.replace(",", "").isdecimal() and any(map(is_colour, held)):
        raise UserError(f"{layer.path} has colours, not the values {label}. Give one such as #0000ff.")
    chosen = held if label is None else [each for each in found if is_named(layer, each, wanted)]
    truth = where(layer.values, sorted(set(chosen) - set(ignored)))
    # A few pixels are all border, and nobody draws on a background of 1.
    has_border = chosen and min(truth.shape[-2:]) >= _SMALLEST_SIDE and found != [1]
    border = border_share(truth) if has_border else 0.0
    # One grey throughout is a mask that is all target, if the rest of the data set agrees.
    if label is None and border >= _WHOLE_BORDER and (len(found) > 1 or is_colour(held[0])):
        raise covers_border(f"The label of {layer.path} covers the image's whole border", held[0])
    only = max(layer.names_of(held[0])) if len(held) == 1 else None
    others = frozenset().union(*map(layer.names_of, set(held) - set(chosen)))
    labels = Labels(
        layer.path, label, ignore, bool(chosen), others, only, border, leeway_of(truth) if layer.lossy else 0
    )
    return Mask(truth, where(layer.values, ignored) if ignored else None, labels)


def union(masks: Sequence[Mask], shape: Sequence[int]) -> Mask:
    """Of the parts of one truth. Those were listed together, so the first one's label speaks for all."""
    if len(masks) == 1:
        return masks[0]
    truth = functools.reduce(np.logical_or, (mask.truth for mask in masks), np.zeros(shape, bool))
    ignored = [mask.ignored for mask in masks if mask.ignored is not None]
    labels = max((m.labels for m in masks if m.labels), key=lambda each: each.has_target, default=None)
    return Mask(truth, np.any(ignored, axis=0) & ~truth if ignored else None, labels)


def with_exact_labels(layer: Layer, named: frozenset[int]) -> tuple[Layer, list[int]]:
    """Without noise and soft edges, and the labels that are left."""
    found = distinct(layer.values)
    if not (found[-1] if layer.lossy else is_soft(layer.values, found, len(named))):
        return layer, found.tolist()
    peak = WHITE if is_colour(int(found[-1])) else found[-1]
    if peak < VISIBLE or (layer.lossy and any(0 < each <= NOISE * peak for each in named - {1})):
        raise UserError(
            f"{layer.path} has labels too dark to tell from its noise or soft edges. Save the original "
            "masks as PNG, and resize them by nearest neighbour."
        )
    values, unexplained = harden(layer.values, found, named)
    if unexplained > 0.5:
        raise UserError(
            f"{layer.path} is a picture of many shades, not a mask of one or several labels. Check which "
            "files are given as masks."
        )
    return layer.but(values=values, aliases={}, lossy=True), distinct(values).tolist()


def is_named(layer: Layer, label: int, names: frozenset[int]) -> bool:
    # Black ink on a transparent layer is black, and what lies around it is not.
    is_transparent = label == BACKGROUND and BACKGROUND in layer.aliases.get(WHITE, ())
    return not is_transparent and not names.isdisjoint(layer.names_of(label))


def where(values: Int[np.ndarray, "*shape"], labels: list[int]) -> Bool[np.ndarray, "*shape"]:
    if not labels:
        return np.zeros(values.shape, bool)
    return values == labels[0] if len(labels) == 1 else np.isin(values, labels)


def border_share(mask: Bool[np.ndarray, "*slices h w"]) -> float:
    return float(_border(mask).mean())


def _border(pixels: Shaped[np.ndarray, "*slices h w"]) -> Shaped[np.ndarray, "n"]:
    return np.concatenate([pixels[..., [0, -1], :], pixels[..., [0, -1]]], axis=None)


def several_labels(layer: Layer, held: list[int], key: str = "data.label") -> UserError:
    """The remedy leaves out a label that covers the border, since that is the background."""
    edge = _border(layer.values)
    targets = [each for each in held if 2 * np.count_nonzero(edge == each) <= len(edge)]
    if targets != held and (layer.values == BACKGROUND).any():
        targets = [BACKGROUND, *targets]
    message = f"{layer.path} has several labels ({written(held).replace(',', ', ')}). "
    if held[-1] == WHITE and held[-2] < VISIBLE and key == "data.label":
        targets = held[:-1]
        message += "If 255 marks pixels to leave out, use `data.ignore=255`. "
    message += f"Choose one with `{key}={written(targets[:1])}`"
    return UserError(message + (f", or join some with `{key}={written(targets)}`." if targets[1:] else "."))


def covers_border(finding: str, label: int) -> UserError:
    name = written([label])
    return UserError(
        f"{finding}, as a background does. If {name} is the background, name the target, as with "
        f"`data.label=0` for black. If it is the target, say so with `data.label={name}`."
    )
