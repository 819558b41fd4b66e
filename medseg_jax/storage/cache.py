"""The one folder that holds everything which can be computed again."""

import contextlib
import fcntl
import hashlib
import os
import stat
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import filelock
import platformdirs
from etils import epath

from medseg_jax.errors import UserError
from medseg_jax.storage.files import (
    absolute,
    download,
    is_local,
    move_folder,
    size_of,
    versions_in,
    write_atomically,
)

_DEFAULT_LIMIT_GB = 50
_LAST_USED, _IN_USE = "last_used", ".in-use"
_ENTRIES = "entries"
_FOLDERS = {_ENTRIES, "compiled", "kernels", "fitting"}
_PRIVATE, _OTHERS = stat.S_IRWXU, stat.S_IRWXG | stat.S_IRWXO
# For entries that nothing holds: those in a bucket, and those that a job has only just claimed.
_GRACE_SECONDS = 3600


def cache_root() -> epath.Path:
    root = absolute(os.environ.get("MEDSEG_CACHE") or _default_root())
    with contextlib.suppress(OSError):  # Earlier releases left it open, and this job may claim nothing.
        if is_local(root) and _is_own(root / _ENTRIES):
            _make_private(root / _ENTRIES)
    return root


def local_root() -> epath.Path:
    """For what only a disk can hold: the cache itself, unless that is in a bucket."""
    return cache_root() if is_local(cache_root()) else _default_root()


def _default_root() -> epath.Path:
    return absolute(platformdirs.user_cache_dir("medseg-jax"))


def claim(key: str, root: epath.Path | None = None) -> epath.Path:
    """The folder for `key`, marked as just used."""
    entry = _private_entries(root or cache_root()) / key
    write_atomically(entry / _LAST_USED, "")
    return entry


def _private_entries(root: epath.Path) -> epath.Path:
    """Entries hold scans, so only their user may enter. Of several who share a `root`, each has a folder."""
    if not is_local(root):
        return root / _ENTRIES
    try:
        root.mkdir(parents=True, exist_ok=True)
        for entries in (root / _ENTRIES, root / f"{_ENTRIES}-{os.geteuid()}"):
            Path(entries).mkdir(_PRIVATE, exist_ok=True)
            if _is_own(entries):
                break
        _make_private(entries)
    except PermissionError:
        raise UserError(
            f"{root} cannot hold a private folder for your scans. Set MEDSEG_CACHE to a folder of your own."
        ) from None
    if _is_only_our_cache(root):
        with contextlib.suppress(PermissionError):
            _make_private(root)
    return entries


def _is_only_our_cache(root: epath.Path) -> bool:
    """A folder that others write to, or that has other uses, keeps its permissions."""
    is_shared = not _is_own(root) or os.stat(root).st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return not is_shared and set(os.listdir(root)) <= _FOLDERS


def _is_own(folder: epath.Path) -> bool:
    return os.stat(folder).st_uid == os.geteuid()


def _make_private(folder: epath.Path) -> None:
    if os.stat(folder).st_mode & _OTHERS:
        os.chmod(folder, _PRIVATE)


def hold(entry: epath.Path, owner: object) -> epath.Path:
    """Keep every job from evicting a claimed `entry`, for as long as `owner` lives. Returns the entry."""
    if is_local(entry):
        lock = os.open(entry / _IN_USE, os.O_RDWR | os.O_CREAT)
        weakref.finalize(owner, os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_SH)
    return entry


def local_copy(folder: epath.Path, owner: object = None) -> epath.Path:
    """`folder`, or a copy if it is in a bucket, which any `owner` holds. A host downloads it once."""
    if is_local(folder):
        return folder
    versions = versions_in(folder)
    state = repr([str(folder), versions])
    entry = claim(f"copy-{hashlib.sha256(state.encode()).hexdigest()[:32]}", local_root())
    if owner is not None:
        hold(entry, owner)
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
        limit = float(setting) * 1e9
    except ValueError:
        raise UserError(f"MEDSEG_CACHE_GB is {setting!r}. Set it to a number of gigabytes.") from None
    marks = {}
    for mark in _private_entries(root or cache_root()).glob(f"*/{_LAST_USED}"):
        # Another job may be writing or trimming at the same time.
        with contextlib.suppress(FileNotFoundError):
            marks[mark] = mark.stat().mtime
    in_use, idle = 0, []
    for mark in sorted(marks, key=marks.__getitem__, reverse=True):
        with contextlib.suppress(FileNotFoundError), _unless_held(mark.parent) as is_free:
            if is_free and time.time() - marks[mark] >= _GRACE_SECONDS:
                idle.append((mark.parent, size_of(mark.parent)))
            else:
                in_use += size_of(mark.parent)
    room = limit - in_use
    for entry, size in idle:
        if (room := room - size) < 0:
            with contextlib.suppress(FileNotFoundError), _unless_held(entry) as is_free:
                if is_free:
                    entry.rmtree(missing_ok=True)
    return limit - in_use


@contextlib.contextmanager
def _unless_held(entry: epath.Path) -> Iterator[bool]:
    """Whether nothing holds `entry`. If so, nothing can during the block."""
    if not is_local(entry) or not (entry / _IN_USE).exists():
        yield True
        return
    try:
        with open(entry / _IN_USE, "rb+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield True
    except BlockingIOError:
        yield False
