"""The splits that folders give to a table's rows."""

import itertools
import os
import posixpath
from collections.abc import Sequence

from etils import epath

from medseg_jax.data.formats.split_names import split_named
from medseg_jax.data.layouts.folders import IMAGE_FOLDERS
from medseg_jax.data.lookup import as_posix, fold, is_absolute
from medseg_jax.errors import UserError


def within(outer: str | None, own: str | None, where: object) -> str | None:
    """The split of a row in a folder or file of one split. Rows may be held out of train, but of no other."""
    if outer not in (None, "train") and own not in (None, outer):
        raise UserError(
            f"{where} is marked {own}, but lies among the {outer} images. Move it, or mark it {outer}."
        )
    return own or outer


def splits_from_paths(
    folder: epath.Path, images: Sequence[epath.Path], written: Sequence[str]
) -> list[str | None]:
    """By the nearest folder named after a split, as the image was found or else as its row has it.

    What lies above both the table's `folder` and the images, such as a home called `dev`, says nothing.
    """
    parents = [_parts(os.fspath(image))[:-1] for image in images]
    above = _shared([*parents, home := _parts(os.fspath(folder))])
    if above < len(home):  # The images lie elsewhere, and only their own folder counts for all.
        above = max(above, _above_own_folder(parents))
    spelt = [_parts(name)[:-1] for name in written]
    foreign = _shared([parts for parts, name in zip(spelt, written, strict=True) if is_absolute(name)])
    return [
        _nearest(parent[above:]) or (_nearest(parts[foreign:]) if is_absolute(name) else None)
        for parent, parts, name in zip(parents, spelt, written, strict=True)
    ]


def _parts(path: str) -> list[str]:
    return posixpath.normpath(as_posix(path)).split("/")


def _shared(paths: Sequence[list[str]]) -> int:
    return len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


def _above_own_folder(parents: Sequence[list[str]]) -> int:
    shared = parents[0][: _shared(parents)] if parents else []
    return len(shared) - (2 if shared and fold(shared[-1]) in IMAGE_FOLDERS else 1)


def _nearest(folders: list[str]) -> str | None:
    named = ("test" if name == "imagesTs" else split_named(name) for name in reversed(folders))
    return next(filter(None, named), None)
