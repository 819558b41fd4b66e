"""Images and masks paired by name, in `images/` and `masks/`, and those again in a folder per split.

With `labels/` and `attribution_map/`, the latter is the layout of Simple-ViLMedSAM's authors.
"""

import dataclasses
import re

from etils import epath

from medseg_jax.data.case import SPLIT_NAMES, Case
from medseg_jax.data.images import is_image
from medseg_jax.data.layouts.options import Options
from medseg_jax.data.lookup import ImageFinder, child, children, fold
from medseg_jax.errors import UserError

IMAGE_FOLDERS = ("images", "image", "img", "imgs")
MASK_FOLDERS = ("masks", "mask", "labels", "label")
_MAP_FOLDER = "attribution_map"
_MASK_STEMS = ("{}", "{}_mask", "mask_{}", "{}_segmentation")
_KVASIR_NAME = re.compile(r"c[jk][0-9a-z]{23}")


def read_paired_folders(root: epath.Path, options: Options) -> list[Case]:
    finder, images, masks = ImageFinder(), child(root, *IMAGE_FOLDERS), child(root, *MASK_FOLDERS)
    paths, has_maps = list(filter(is_image, children(images))), child(root, _MAP_FOLDER) is not None
    # Kvasir-SEG as its publisher ships it has no prompts, but unmistakable names.
    prompts = ("polyp",) if all(_KVASIR_NAME.fullmatch(path.stem) for path in paths) else ()
    cases = []
    for image in paths:
        attribution = attribution_of(image, finder)
        if has_maps and attribution is None:
            raise UserError(f"{image} has no map of the same name in {root / _MAP_FOLDER}.")
        mask = mask_of(image, masks, finder)
        cases.append(Case(image.stem, image, (mask,), prompts, label=options.label, attribution=attribution))
    return cases


def read_split_folders(root: epath.Path, options: Options) -> list[Case]:
    return [
        dataclasses.replace(case, split=SPLIT_NAMES[fold(folder.name)])
        for folder in children(root)
        if fold(folder.name) in SPLIT_NAMES
        for case in read_paired_folders(folder, options)
    ]


def mask_of(image: epath.Path, masks: epath.Path | None, finder: ImageFinder) -> epath.Path:
    found = list(filter(None, (finder.find(stem.format(image.stem), masks) for stem in _MASK_STEMS)))
    if len(found) > 1:
        raise UserError(f"The mask of {image} could be {found[0]} or {found[1]}. Name it in a table.")
    if not found:
        raise UserError(f"{image} has no mask of the same name in {masks or 'masks/'}.")
    return found[0]


def attribution_of(image: epath.Path, finder: ImageFinder) -> epath.Path | None:
    """Its ready-made map, in the folder `attribution_map/` beside the folder that it is in."""
    return finder.find(f"{_MAP_FOLDER}/{image.stem}", image.parent.parent)
