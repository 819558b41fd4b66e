"""Writing results so that neither a crash nor a spreadsheet can spoil them."""

import contextlib
import csv
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from medseg_jax.errors import UserError

PathLike = str | os.PathLike[str]


def is_local(path: PathLike) -> bool:
    return "://" not in os.fspath(path)


def absolute(path: PathLike) -> epath.Path:
    return epath.Path(os.path.realpath(os.path.expanduser(path)) if is_local(path) else path)


@contextlib.contextmanager
def naming_errors(path: epath.Path) -> Iterator[None]:
    """A failed write, as on a full disk, does not say which file it was for."""
    try:
        yield
    except OSError as error:
        error.filename = str(path) if error.errno else error.filename
        raise


def write_atomically(path: epath.Path, content: bytes | str, durable: bool = False) -> None:
    """Readers find the old file or the new one, never a part. If `durable`, even after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with naming_errors(path):
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            if durable and is_local(path):
                with open(partial, "rb+") as file:
                    os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: epath.Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n", durable=True)


def read_versioned_json(path: epath.Path, version: int) -> dict[str, Any]:
    """`version` is the newest that this release knows."""
    try:
        content = json.loads(path.read_bytes())
        found = content["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by medseg ({error}).") from error
    if found not in range(1, version + 1):
        raise UserError(f"{path} has format {found}, and this release reads {version}. Upgrade medseg-jax.")
    return content


def write_csv(path: epath.Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        return (
            f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
        )

    text = io.StringIO()
    csv.writer(text).writerows([header, *([inert(cell) for cell in row] for row in rows)])
    write_atomically(path, text.getvalue())
