"""A TFDS data set on disk: one from `medseg data prepare`, or anybody's with an image and a mask."""

import re

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.options import Options
from medseg_jax.errors import UserError

DATASET_INFO = "dataset_info.json"


def read_prepared(root: epath.Path, options: Options) -> list[Case]:
    """`root` is a version's folder, or one above it with no other data set. The latest version counts."""
    if (folder := _version_folder(root)) is None:
        return []
    from medseg_jax.data.tfds import reading  # TFDS takes a second to import.

    return reading.read_cases(folder, options)


def _version_folder(root: epath.Path) -> epath.Path | None:
    if not root.is_dir():
        return None
    if (root / DATASET_INFO).exists():
        return root
    # Below a data folder come the name, any configuration, and the version.
    found = [
        info.parent
        for depth in range(3)
        for info in root.glob(f"{'[!.]*/' * depth}[0-9]*.[0-9]*.[0-9]*/{DATASET_INFO}")
        if re.fullmatch(r"\d+\.\d+\.\d+", info.parent.name)
    ]
    if len(names := sorted({str(folder.parent) for folder in found})) > 1:
        raise UserError(f"{root} holds several TFDS data sets. Give `data` one of {', '.join(names)}.")
    return max(found, key=lambda folder: tuple(map(int, folder.name.split("."))), default=None)
