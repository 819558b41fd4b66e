"""Finding files as people name them: in any letter case, and with or without their extension."""

import collections
import functools
import posixpath
import re
import unicodedata

from etils import epath

from medseg_jax.data.formats.images import is_image, stem_of
from medseg_jax.data.formats.split_names import SPLITS, split_named
from medseg_jax.errors import UserError

_MAX_DEPTH, _MAX_ENDING = 32, 8
_ABSOLUTE = re.compile(r"[A-Za-z]:/|[/~]|\w+://")


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def as_posix(name: str) -> str:
    return name.replace("\\", "/")


def is_absolute(name: str) -> bool:
    """On any machine."""
    return bool(_ABSOLUTE.match(as_posix(name)))


def as_number(name: str) -> str | None:
    """One spelling for a number that names a file. A spreadsheet turns `001` into `1` or `1.0`."""
    return match[1] if (match := re.fullmatch(r"0*([1-9]\d*|0)(\.0+)?", name)) else None


def children(folder: epath.Path | None) -> list[epath.Path]:
    return (
        sorted(folder.iterdir(), key=lambda path: path.name) if folder is not None and folder.is_dir() else []
    )


def images_in(folder: epath.Path | None) -> list[epath.Path]:
    return list(filter(is_image, children(folder)))


def child(folder: epath.Path | None, *names: str) -> epath.Path | None:
    """The first of `names` that `folder` holds."""
    return _pick(_index_children(children(folder)), *names)


def split_children(folder: epath.Path | None, suffix: str = "") -> list[tuple[str, epath.Path]]:
    """Those that are named after a split, with that split: train first, and test last."""
    named = [(split_named(fold(p.name).removesuffix(suffix)), p) for p in children(folder)]
    return [(s, p) for s in SPLITS for split, p in named if split == s and fold(p.name).endswith(suffix)]


class ImageFinder:
    """Lists each folder once, so that a look-up costs the same in a folder of any size."""

    def __init__(self) -> None:
        listed = functools.cache(children)
        self._index = functools.cache(lambda folder: _index_images(listed(folder)))
        self._children = functools.cache(lambda folder: _index_children(listed(folder)))
        self._descend = functools.cache(self._folder_at)
        self._numbers = functools.cache(lambda folder: _index_numbers(listed(folder)))

    def find(self, name: str, *folders: epath.Path | None) -> epath.Path | None:
        """The image at the relative or absolute path `name`, in the first of `folders` that has it."""
        parent, base = posixpath.split(as_posix(name))
        for folder in filter(None, folders):
            matches = self._index(self._descend(folder, parent)).get(fold(base), [])
            if matches:
                return _only(name, [p for p in matches if base in (p.name, stem_of(p))] or matches)
        return None

    def find_written(self, name: str, *folders: epath.Path | None) -> epath.Path | None:
        """Also for a number that lost its zeros, and by the ending of a path from somewhere else."""
        if path := self.find(name, *folders):
            return path
        *parents, base = as_posix(name).split("/")
        present = list(filter(None, folders))
        # Where its folder exists, the file is just missing.
        moved = not any(self._descend(folder, "/".join(parents)).is_dir() for folder in present)
        endings = range(1, len(parents) + is_absolute(name))[-_MAX_ENDING:] if moved else ()
        for start in (0, *endings):
            for folder in present:
                inner = self._descend(folder, "/".join(parents[start:]).lstrip("/" if start else ""))
                if path := self.find(base, inner):
                    return path
                if matches := self._numbers(inner).get(as_number(base)):
                    return _only(name, matches)
        return None

    def _folder_at(self, folder: epath.Path, relative: str) -> epath.Path:
        if relative.startswith(("gs://", "s3://", "az://", "hf://")):
            return epath.Path(relative)
        relative = re.sub("/+", "/", relative)  # epath takes any `://` for a bucket's.
        if relative.startswith("/"):
            return epath.Path(relative)
        if relative.count("/") > _MAX_DEPTH:  # Each step would cost a listing.
            return folder / relative
        for part in filter(None, relative.split("/")):
            folder = _pick(self._children(folder), part) or folder / part
        return folder


def _only(name: str, matches: list[epath.Path]) -> epath.Path:
    if len(matches) > 1:
        raise UserError(f"{name} could be {matches[0]} or {matches[1]}. Remove one, or name it in full.")
    return matches[0]


def _index_numbers(paths: list[epath.Path]) -> dict[str | None, list[epath.Path]]:
    index: dict[str | None, list[epath.Path]] = {}
    for path in filter(is_image, paths):
        if number := as_number(stem_of(path)):
            index.setdefault(number, []).append(path)
    return index


def _index_children(paths: list[epath.Path]) -> dict[str, epath.Path]:
    return {fold(path.name): path for path in paths} | {path.name: path for path in paths}


def _pick(index: dict[str, epath.Path], *names: str) -> epath.Path | None:
    """A name's own spelling wins, where a folder holds both `A` and `a`."""
    return next((index[key] for name in names for key in (name, fold(name)) if key in index), None)


def _index_images(paths: list[epath.Path]) -> dict[str, list[epath.Path]]:
    index = collections.defaultdict(list)
    for path in filter(is_image, paths):
        for name in {fold(path.name), fold(stem_of(path))}:
            index[name].append(path)
    return index
