"""Folders of masks that a layout has passed by, although they look like a split of the data set."""

import os
import re
from collections.abc import Sequence

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import is_image
from medseg_jax.data.formats.split_names import split_named, splits_mentioned
from medseg_jax.data.lookup import children
from medseg_jax.data.problems import Problems

_HELD_OUT = re.compile("hold.?out|held.?out|external|unseen|^eval", re.I)
_MASKS = re.compile("mask|label|truth|^gts?$", re.I)


def report_unread_folders(root: epath.Path, cases: Sequence[Case], problems: Problems) -> None:
    """Those that are named like a split, and any beside folders that were read as splits."""
    used: set[str] = set()
    for path in (os.fspath(path) for case in cases for path in (case.image, *case.masks)):
        while (path := os.path.dirname(path)) not in used and path.startswith(f"{root}/"):
            used.add(path)
    beside_splits = {os.path.dirname(path) for path in used if split_named(os.path.basename(path))}
    for parent in sorted({str(root), *beside_splits}):
        for folder in children(epath.Path(parent)):
            if str(folder) in used or folder.name.startswith((".", "__")):
                continue
            is_split = splits_mentioned(folder.name) or _HELD_OUT.search(folder.name)
            if _holds_masks(folder, 2) if is_split else parent in beside_splits and _holds_masks(folder, 1):
                problems.report(
                    f"{folder} holds masks that would be left out. Make it part of train, val or test, or "
                    f"move it out of {parent}. To read only a table's rows, give `data` the table."
                )


def _holds_masks(folder: epath.Path, depth: int) -> bool:
    inside = children(folder)
    if _MASKS.search(folder.name) and any(map(is_image, inside)):
        return True
    return depth > 0 and any(_holds_masks(path, depth - 1) for path in inside if not is_image(path))
