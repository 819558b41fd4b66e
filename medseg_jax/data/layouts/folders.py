"""Images and masks paired by name, in `images/` and `masks/`."""

import re

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.images import is_image
from medseg_jax.data.layouts.options import Options
from medseg_jax.data.lookup import ImageFinder, child, children
from medseg_jax.errors import UserError

IMAGE_FOLDERS = ("images", "image", "img", "imgs")
MASK_FOLDERS = ("masks", "mask", "labels", "label")
MAP_FOLDER = "attribution_map"
_MASK_STEMS = ("{}", "{}_mask", "mask_{}", "{}_segmentation")
_KVASIR_NAME = re.compile(r"c[jk][0-9a-z]{23}")


def read_paired_folders(root: epath.Path, options: Options) -> list[Case]:
    finder, images, masks = ImageFinder(), child(root, *IMAGE_FOLDERS), child(root, *MASK_FOLDERS)
    paths = list(filter(is_image, children(images)))
    # Kvasir-SEG as its publisher ships it has no prompts, but unmistakable names.
    prompts = ("polyp",) if all(_KVASIR_NAME.fullmatch(path.stem) for path in paths) else ()
    return [Case(p.stem, p, (mask_of(p, masks, finder),), prompts, label=options.label) for p in paths]


def mask_of(image: epath.Path, masks: epath.Path | None, finder: ImageFinder) -> epath.Path:
    found = list(filter(None, (finder.find(stem.format(image.stem), masks) for stem in _MASK_STEMS)))
    if len(found) > 1:
        raise UserError(f"The mask of {image} could be {found[0]} or {found[1]}. Name it in a table.")
    if not found:
        raise UserError(f"{image} has no mask of the same name in {masks or 'masks/'}.")
    return found[0]


def attribution_of(image: epath.Path, finder: ImageFinder) -> epath.Path | None:
    """Its ready-made map, in the folder `attribution_map/` beside the folder that it is in."""
    return finder.find(f"{MAP_FOLDER}/{image.stem}", image.parent.parent)
