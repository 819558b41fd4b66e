"""Paths can name a ward or a patient, so what gets handed on has `place_of` them instead.

Where a base lies is noted apart from the model: in its run, and in a folder of the user's own.
"""

import contextlib
import os
import re
import types
from collections.abc import Mapping
from typing import Any

import platformdirs
from etils import epath

from medseg_jax.config.recipes import override, place_of
from medseg_jax.config.settings import Recipe
from medseg_jax.models.bases import RANDOM_TINY
from medseg_jax.storage.files import is_local, write_atomically

# The record of each base, by its key.
Bases = Mapping[str, Mapping[str, Any]]
_NO_BASES: Bases = types.MappingProxyType({})
_NOTES = "places"


def without_paths(recipe: Recipe, bases: Bases = _NO_BASES) -> Recipe:
    """It names the `bases` as their records do."""
    sources = {key: base["source"] for key, base in bases.items()}
    sources |= {key: place_of(path) for key, path in _paths_of_bases(recipe, bases).items()}
    folders = [folder.model_dump() | {"path": place_of(folder.path)} for folder in recipe.data.folders]
    return override(recipe, {"init": None, "data.folders": folders, "model": sources})


def records_without_paths(bases: Bases) -> Bases:
    return {
        key: {**base, "source": place_of(base["source"])} if os.path.isabs(base["source"]) else base
        for key, base in bases.items()
    }


def note_places(recipe: Recipe, bases: Bases, run: epath.Path | None = None) -> None:
    """So that `find_base` finds them."""
    for path in _paths_of_bases(recipe, bases).values():
        if run:
            _note(run / _NOTES, path)
        with contextlib.suppress(OSError):  # Without a home to write in, loading asks where the base is.
            os.makedirs(_users_notes(), 0o700, exist_ok=True)
            _note(_users_notes(), path)


def find_base(source: str, model: epath.Path) -> str:
    """The path that `source` stands for in the folder `model`, if it is known here, or else `source`."""
    if place_of(source) == source:
        for notes in (model.parent / _NOTES, _users_notes()):
            with contextlib.suppress(OSError):
                return os.fsdecode(_file_for(notes, source).read_bytes())
    return source


def _paths_of_bases(recipe: Recipe, bases: Bases) -> dict[str, str]:
    """One that was never loaded has no record, only what the recipe says."""
    named = {
        key: os.path.abspath(os.path.expanduser(source)) if is_local(source) else source
        for key, source in recipe.model.bases.items()
        if key not in bases and isinstance(source, str) and _is_path(source)
    }
    return named | {key: base["source"] for key, base in bases.items() if os.path.isabs(base["source"])}


def _is_path(source: str) -> bool:
    if source in ("", RANDOM_TINY, place_of(source)):
        return False
    return os.path.exists(source) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)


def _users_notes() -> epath.Path:
    # Not in the cache, which may be deleted.
    return epath.Path(platformdirs.user_state_dir("medseg-jax"), _NOTES)


def _file_for(notes: epath.Path, source: str) -> epath.Path:
    return notes / place_of(source).rpartition("/")[2]


def _note(notes: epath.Path, path: str) -> None:
    file, content = _file_for(notes, path), os.fsencode(path)
    if not file.exists() or file.read_bytes() != content:
        write_atomically(file, content, durable=True)
