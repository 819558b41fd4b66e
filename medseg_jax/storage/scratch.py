"""Private folders for unfinished work. Each is locked while its job lives, so a later job can clear it."""

import contextlib
import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

PREFIX = ".incomplete."
_NAME = re.compile(re.escape(PREFIX) + "[0-9a-f]{32}")
# Inside a scratch folder: the files while they are written, and once they all are.
_WORK, _WHOLE = "work", "whole"


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """An empty folder below `parent`, with ordinary permissions inside one that only its owner can enter."""
    clear_abandoned(parent)
    parent.mkdir(parents=True, exist_ok=True)
    folder = parent / f"{PREFIX}{uuid.uuid4().hex}"
    with open(_lock_of(folder), "wb") as lock:
        try:
            with contextlib.suppress(OSError):  # A disk without locks. Nothing is cleared there either.
                fcntl.flock(lock, fcntl.LOCK_EX)
            folder.mkdir(0o700)
            (folder / _WORK).mkdir()
            yield folder / _WORK
        finally:
            _remove(folder)


def require_intact(work: Path) -> None:
    """Where locks do not reach across hosts, another job may have taken the folder for abandoned."""
    if not _lock_of(work.parent).exists():
        raise OSError(f"Another job has cleared {work.parent}. Try again.")


def move_into_parent(work: Path, last: str | None) -> None:
    """If this is cut short, `clear_abandoned` moves the rest."""
    _move_out(work.rename(work.with_name(_WHOLE)), last)


def clear_abandoned(parent: Path) -> None:
    for name in filter(
        _NAME.fullmatch, os.listdir(parent) if parent.is_dir() and os.access(parent, os.R_OK) else ()
    ):
        folder = parent / name
        # It fails for a folder that is in use, or another user's.
        with contextlib.suppress(OSError), open(_lock_of(folder), "ab", opener=_never_a_link) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if folder.lstat().st_uid == os.geteuid() and (folder / _WHOLE).exists():
                _move_out(folder / _WHOLE, None)
            _remove(folder)


def _move_out(files: Path, last: str | None) -> None:
    for child in sorted(files.iterdir(), key=lambda child: child.name == last):
        if not (target := files.parent.parent / child.name).exists():
            child.rename(target)


def _never_a_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    _lock_of(folder).unlink(missing_ok=True)
