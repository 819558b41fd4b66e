"""Finding files as people name them: in any letter case, and with or without their extension."""

import collections
import functools
import posixpath
import unicodedata

from etils import epath

from medseg_jax.data.formats.images import is_image, stem_of
from medseg_jax.errors import UserError


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def children(folder: epath.Path | None) -> list[epath.Path]:
    return sorted(folder.iterdir(), key=str) if folder is not None and folder.is_dir() else []


def images_in(folder: epath.Path | None) -> list[epath.Path]:
    return list(filter(is_image, children(folder)))


def child(folder: epath.Path | None, *names: str) -> epath.Path | None:
    """The first of `names` that `folder` holds."""
    return _pick(_index_children(folder), *names)


class ImageFinder:
    """Lists each folder once, so that a look-up costs the same in a folder of any size."""

    def __init__(self) -> None:
        self._index = functools.cache(_index_images)
        self._children = functools.cache(_index_children)

    def find(self, name: str, *folders: epath.Path | None) -> epath.Path | None:
        """The image at the relative or absolute path `name`, in the first of `folders` that has it."""
        parent, base = posixpath.split(name.replace("\\", "/"))
        for folder in filter(None, folders):
            matches = self._index(self._descend(folder, parent)).get(fold(base), [])
            matches = [path for path in matches if base in (path.name, stem_of(path))] or matches
            if len(matches) > 1:
                raise UserError(
                    f"{name} could be {matches[0]} or {matches[1]}. Remove one, or name it in full."
                )
            if matches:
                return matches[0]
        return None

    def _descend(self, folder: epath.Path, relative: str) -> epath.Path:
        if relative.startswith("/") or "://" in relative:
            return epath.Path(relative)
        for part in filter(None, relative.split("/")):
            folder = _pick(self._children(folder), part) or folder / part
        return folder


def _index_children(folder: epath.Path | None) -> dict[str, epath.Path]:
    paths = children(folder)
    return {fold(path.name): path for path in paths} | {path.name: path for path in paths}


def _pick(index: dict[str, epath.Path], *names: str) -> epath.Path | None:
    """A name's own spelling wins, where a folder holds both `A` and `a`."""
    return next((index[key] for name in names for key in (name, fold(name)) if key in index), None)


def _index_images(folder: epath.Path) -> dict[str, list[epath.Path]]:
    index = collections.defaultdict(list)
    for path in images_in(folder):
        for name in {fold(path.name), fold(stem_of(path))}:
            index[name].append(path)
    return index
