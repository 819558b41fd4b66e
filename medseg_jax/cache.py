"""The one folder that holds everything which can be computed again."""

import contextlib
import hashlib
import os
import time

import filelock
import platformdirs
from etils import epath

from medseg_jax.errors import UserError
from medseg_jax.files import absolute, download, is_local, move_folder, size_of, versions_in, write_atomically

_DEFAULT_LIMIT_GB = 50
_LAST_USED = "last_used"
# A job opens its data within moments of marking it, and an open file outlives its deletion.
_GRACE_SECONDS = 3600


def cache_root() -> epath.Path:
    return absolute(os.environ.get("MEDSEG_CACHE") or _default_root())


def local_root() -> epath.Path:
    """For what only a disk can hold: the cache itself, unless that is in a bucket."""
    return cache_root() if is_local(cache_root()) else _default_root()


def _default_root() -> epath.Path:
    return absolute(platformdirs.user_cache_dir("medseg-jax"))


def claim(key: str, root: epath.Path | None = None) -> epath.Path:
    """The folder for `key`, marked as just used."""
    entry = (root or cache_root()) / "entries" / key
    write_atomically(entry / _LAST_USED, "")
    return entry


def local_copy(folder: epath.Path) -> epath.Path:
    """`folder`, or a copy of its files if it is in a bucket. The processes of a host download it once."""
    if is_local(folder):
        return folder
    versions = versions_in(folder)
    state = repr([str(folder), versions])
    entry = claim(f"copy-{hashlib.sha256(state.encode()).hexdigest()[:32]}", local_root())
    copy, partial = entry / "whole", entry / "partial"
    with filelock.FileLock(entry / ".lock"):
        if not copy.exists():
            partial.mkdir(exist_ok=True)
            for name in versions:
                download(folder / name, partial / name)
            move_folder(partial, copy)
            trim(local_root())
    return copy


def trim(root: epath.Path | None = None) -> float:
    """Delete the least recently used entries until the rest fit in `MEDSEG_CACHE_GB`.

    Returns the bytes left for entries in use, which are never deleted.
    """
    setting = os.environ.get("MEDSEG_CACHE_GB") or _DEFAULT_LIMIT_GB
    try:
        room = room_for_use = float(setting) * 1e9
    except ValueError:
        raise UserError(f"MEDSEG_CACHE_GB is {setting!r}. Set it to a number of gigabytes.") from None
    marks = {}
    for mark in (root or cache_root()).glob(f"entries/*/{_LAST_USED}"):
        # Another job may be writing or trimming at the same time.
        with contextlib.suppress(FileNotFoundError):
            marks[mark] = mark.stat().mtime
    for mark in sorted(marks, key=marks.__getitem__, reverse=True):
        with contextlib.suppress(FileNotFoundError):
            room -= size_of(mark.parent)
        if time.time() - marks[mark] < _GRACE_SECONDS:
            room_for_use = room
        elif room < 0:
            mark.parent.rmtree(missing_ok=True)
    return room_for_use
