"""Images and masks paired by name, in `images/` and `masks/`."""

import itertools
import re
from collections.abc import Sequence

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import stem_of
from medseg_jax.data.lookup import ImageFinder, child, images_in
from medseg_jax.data.options import Options
from medseg_jax.errors import UserError

IMAGE_FOLDERS = ("images", "image", "img", "imgs")
MASK_FOLDERS = ("masks", "mask", "labels", "label", "labelcol", "gts", "gt", "ground-truths")
MAP_FOLDER = "attribution_map"
MASK_STEMS = ("{}", "{}_mask", "mask_{}", "{}_segmentation")
_KVASIR_NAME = re.compile(r"c[jk][0-9a-z]{23}")


def read_paired_folders(root: epath.Path, options: Options) -> list[Case]:
    cases = pair_up(child(root, *IMAGE_FOLDERS), child(root, *MASK_FOLDERS), options)
    # Kvasir-SEG as its publisher ships it has no prompts, but unmistakable names.
    if all(_KVASIR_NAME.fullmatch(case.name) for case in cases):
        return [case.but(prompts=("polyp",)) for case in cases]
    return cases


def pair_up(images: epath.Path | None, masks: epath.Path | None, options: Options) -> list[Case]:
    finder, cases = ImageFinder(), []
    for image in images_in(images):
        with options.problems.skipping():
            cases.append(Case(stem_of(image), image, masks_of(image, masks, finder), label=options.label))
    if cases:
        remark_on_unused(masks, cases, "has no image of the same name", options)
    return cases


def remark_on_unused(folder: epath.Path | None, cases: Sequence[Case], why: str, options: Options) -> None:
    if options.problems.collect:
        used = {path for case in cases for path in (case.image, *case.masks)}
        for path in images_in(folder):
            if path not in used:
                options.problems.remark(f"{path} {why}, so it is left out.")


def masks_of(image: epath.Path, masks: epath.Path | None, finder: ImageFinder) -> tuple[epath.Path, ...]:
    """The mask of its name, and further ones that count up from it, as in `a_mask_1` or `a_1`."""
    found, name = [], stem_of(image)
    for stem in (pattern.format(name) for pattern in MASK_STEMS):
        own = [path] if (path := finder.find(stem, masks)) else []
        for number in itertools.count():
            path = finder.find(f"{stem}_{number}", masks)
            if path is None and number > 1:
                break
            # It may be the mask of another image, called `a_1`.
            if path and not (stem.endswith(name) and finder.find(f"{name}_{number}", image.parent)):
                own.append(path)
        found += [own] if own else []
    if len(found) > 1:
        raise UserError(f"The mask of {image} could be {found[0][0]} or {found[1][0]}. Name it in a table.")
    if not found:
        raise UserError(f"{image} has no mask of the same name in {masks or 'masks/'}.")
    return tuple(found[0])


def attribution_of(image: epath.Path, finder: ImageFinder) -> epath.Path | None:
    """Its ready-made map, in the folder `attribution_map/` beside the folder that it is in."""
    return finder.find(f"{MAP_FOLDER}/{stem_of(image)}", image.parent.parent)
