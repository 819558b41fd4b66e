"""Kónya's chest CT slices, whose masks have the lungs in blue, the heart in green and the trachea in red."""

import re

import numpy as np
from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import is_volume
from medseg_jax.data.formats.pictures import read_image
from medseg_jax.data.formats.tables import read_table
from medseg_jax.data.layouts.folders import read_paired_folders
from medseg_jax.data.layouts.table_files import tables_in
from medseg_jax.data.lookup import ImageFinder, child, images_in
from medseg_jax.data.options import Options

_COLOURS = {"lung": "#0000ff", "heart": "#00ff00", "trachea": "#ff0000"}


def read_chest_ct(root: epath.Path, options: Options) -> list[Case]:
    """`data.label` is `lung`, unless it names another organ or a colour."""
    cases = _read_published(root, options) or (
        read_paired_folders(root, options) if _is_flat_copy(root) else []
    )
    organ = (options.label or "lung").lower()
    prompts = (organ,) if organ in _COLOURS else ()
    return [case.but(prompts=prompts, label=_COLOURS.get(organ, organ)) for case in cases]


def _read_published(root: epath.Path, options: Options) -> list[Case]:
    if (table := child(root, "train.csv")) is None:
        return []
    images, masks = (child(child(root, name), name) for name in ("images", "masks"))
    if images is None or masks is None:
        return []
    finder, cases = ImageFinder(), []
    for row in read_table(table, options.problems):
        image, mask = finder.find(row.cells["image"], images), finder.find(row.cells.get("mask", ""), masks)
        if image is None or mask is None:
            options.problems.report(
                f"{row.where}: its {'mask' if image else 'image'} is not in {masks if image else images}."
            )
            continue
        cases.append(Case(image.stem, image, (mask,), patient=image.stem.partition("_")[0]))
    return cases


def _is_flat_copy(root: epath.Path) -> bool:
    """Plain folders count if they go by this data set's name, have no table, and have its blue lungs."""
    if not re.search(r"chest[-_ ]?ct", root.name, re.I) or tables_in(root):
        return False
    masks = [path for path in images_in(child(root, "masks")) if not is_volume(path)]
    sample = (np.asarray(read_image(path), np.int16) for path in masks[:: len(masks) // 8 + 1])
    return any((pixels[..., 2] - pixels[..., :2].max(-1) > 200).any() for pixels in sample)
