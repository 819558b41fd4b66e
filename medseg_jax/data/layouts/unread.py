"""Folders of masks that a layout has passed by, although they look like a split of the data set."""

import os
import re
from collections.abc import Sequence

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import is_image
from medseg_jax.data.formats.split_names import SPLIT_NAMES, split_named, splits_mentioned
from medseg_jax.data.lookup import children, images_in
from medseg_jax.data.problems import Problems

_HELD_OUT = re.compile("hold.?out|held.?out|external|unseen|^eval", re.I)
_IMAGES = re.compile("ima?ge?s?|scan|frame", re.I)
_MASKS = re.compile("mask|label|truth|^gts?$", re.I)


def report_unread_folders(root: epath.Path, cases: Sequence[Case], problems: Problems) -> None:
    """Those that are named like a split, and any beside folders that were read as splits."""
    used: set[str] = set()
    for path in (os.fspath(path) for case in cases for path in (case.image, *case.masks)):
        while (path := os.path.dirname(path)) not in used and path.startswith(f"{root}/"):
            used.add(path)
    beside_splits = {os.path.dirname(path) for path in used if split_named(os.path.basename(path))}
    unread = []
    for parent in sorted({str(root), *beside_splits}):
        inside = children(epath.Path(parent))
        spare = [path for path in inside if str(path) not in used and not path.name.startswith((".", "__"))]
        likely = [path for path in spare if parent in beside_splits or _is_named_as_split(path)]
        unread += _masks_with_images(likely) + [folder for folder in likely if _holds_pairs(folder)]
        # As in masks/test/, beside the masks that were read.
        for masks in (path for path in inside if str(path) in used and _MASKS.search(path.name)):
            inner = (masks / name for name in (*SPLIT_NAMES, *map(str.title, SPLIT_NAMES)))
            unread += [folder for folder in inner if str(folder) not in used and images_in(folder)]
    for folder in unread:
        problems.report(
            f"{folder} holds masks that would be left out. Give each split a folder train, val or test, or "
            "move this one out of the data. To read only a table's rows, give `data` the table."
        )


def _is_named_as_split(path: epath.Path) -> bool:
    return bool(splits_mentioned(path.name) or _HELD_OUT.search(path.name))


def _masks_with_images(paths: Sequence[epath.Path]) -> list[epath.Path]:
    """Masks alone may be predictions."""
    if not any(_IMAGES.search(path.name) and path.is_dir() for path in paths):
        return []
    return [path for path in paths if _MASKS.search(path.name) and images_in(path)]


def _holds_pairs(folder: epath.Path) -> bool:
    inside = children(folder)
    if split_named(folder.name) and any(_MASKS.search(path.name) for path in inside):
        return True
    nested = [children(path) for path in inside if not is_image(path)] if _is_named_as_split(folder) else []
    return any(map(_masks_with_images, (inside, *nested)))
