"""ISIC's skin lesions: folders of images and of masks, whose names may tell their split."""

import re

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.layouts.folders import IMAGE_FOLDERS, MAP_FOLDER
from medseg_jax.data.lookup import child, children, images_in
from medseg_jax.data.options import Options

_NAME = re.compile(r"(ISIC_\d+)(_segmentation)?", re.I)
_SPLIT_WORDS = {"train": "train", "valid": "val", "test": "test"}


def read_isic(root: epath.Path, options: Options) -> list[Case]:
    # A collection of the user's own may have some of ISIC's images among others.
    if not all(_NAME.fullmatch(path.stem) for path in _pictures(child(root, *IMAGE_FOLDERS))):
        return []
    # Unpacking an archive often nests its folder in another of the same name.
    folders = [
        inner for outer in children(root) for inner in (outer, outer / outer.name) if outer.name != MAP_FOLDER
    ]
    images: dict[str, epath.Path] = {}
    masks: dict[str, epath.Path] = {}
    for folder in folders:
        holds_masks = re.search("mask|label|truth", folder.name, re.I)
        for path in images_in(folder):
            if match := _NAME.fullmatch(path.stem):
                found = masks if match[2] or holds_masks else images
                if found.setdefault(match[1].upper(), path) != path:
                    options.problems.report(
                        f"{path} repeats {found[match[1].upper()]}. Keep one edition of ISIC in a folder."
                    )

    cases = []
    for name, image in images.items():
        if name not in masks:
            options.problems.report(
                f"{image} has no mask. {root} needs a folder with {name}_segmentation.png."
            )
            continue
        split = next((s for word, s in _SPLIT_WORDS.items() if word in image.parent.name.lower()), None)
        cases.append(Case(name, image, (masks[name],), ("skin melanoma",), split, label=options.label))
    for name in sorted(masks.keys() - images.keys()) if images else ():
        options.problems.remark(f"{masks[name]} has no image, so it is left out.")
    return cases


def _pictures(folder: epath.Path | None) -> list[epath.Path]:
    """Without the superpixels that ISIC 2017 ships beside its images."""
    return [path for path in images_in(folder) if not path.stem.lower().endswith("_superpixels")]
