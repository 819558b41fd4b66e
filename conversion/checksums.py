"""Proof that the files in a folder are those that were written there."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from conversion.errors import ConversionError


def checksums(folder: Any, names: Iterable[str]) -> dict[str, str]:
    """The SHA-256 of each named file that the folder has. `folder` is a `pathlib` or `epath` path."""
    return {name: _sha256(folder / name) for name in sorted(names) if (folder / name).exists()}


def require_unchanged(folder: Any, stored: Mapping[str, str], remedy: str, names: Iterable[str] = ()) -> None:
    """Raise unless the files are the `stored` ones. Any other of `names` must still be absent."""
    found = checksums(folder, {*stored, *names})
    for name in sorted(found.keys() | stored.keys()):
        if name not in found:
            raise ConversionError(f"{folder / name} is missing. {remedy}")
        if name not in stored:
            raise ConversionError(f"{folder / name} was added after its folder was written. {remedy}")
        if found[name] != stored[name]:
            raise ConversionError(
                f"{folder / name} is damaged, or was edited or replaced: its checksum differs. {remedy}"
            )


def _sha256(path: Any) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
