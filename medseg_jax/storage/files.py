"""Writing results so that neither a crash nor a spreadsheet can spoil them."""

import contextlib
import csv
import io
import os
import posixpath
import reprlib
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath
from etils.epath.backend import fsspec_backend

from conversion.errors import ConversionError
from conversion.json_files import as_json, read_json
from medseg_jax.errors import UserError
from medseg_jax.storage import scratch

PathLike = str | os.PathLike[str]
# Lists the files of a folder while they are on their way to a bucket.
_UPLOAD = f"{scratch.PREFIX}upload"


def is_local(path: PathLike) -> bool:
    return "://" not in os.fspath(path)


def absolute(path: PathLike) -> epath.Path:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"A path is needed in place of {reprlib.repr(path)}.")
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
    content = content.encode() if isinstance(content, str) else content
    if not is_local(path):  # An object appears only once its upload is whole.
        with _uploading(path) as bucket:
            bucket.pipe_file(os.fspath(path), content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with naming_errors(path):
            partial.write_bytes(content)
            if durable:
                with open(partial, "rb+") as file:
                    os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def move_folder(source: epath.Path, target: epath.Path) -> None:
    """Within one disk or bucket, to a `target` whose parent need not exist."""
    if is_local(source):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
    else:  # `rename` insists on the parent, and a flat bucket has no empty folders.
        _file_system(source).mv(os.fspath(source), os.fspath(target), recursive=True)


@contextlib.contextmanager
def staged_folder(target: epath.Path, last: str | None = None) -> Iterator[epath.Path]:
    """An empty local folder, whose files reach the missing or empty `target` unless the block fails.

    A bucket cannot show several files at once, so there the one named `last` vouches for the others.
    """
    if not is_local(target):
        with scratch.scratch_folder(Path(tempfile.gettempdir())) as work:
            yield epath.Path(work)
            _upload_folder(work, target, last)
        return
    # A folder that exists may be a mount point or someone's working directory, so it is filled, not replaced.
    parent = Path(target if target.exists() else target.parent)
    is_new_parent = not parent.exists()
    try:
        with scratch.scratch_folder(parent) as work:
            yield epath.Path(work)
            scratch.require_intact(work)
            if parent == Path(target):
                scratch.move_into_parent(work, last)
            else:
                work.rename(target)
    finally:
        if is_new_parent:
            with contextlib.suppress(OSError):  # It is not empty.
                parent.rmdir()


def _upload_folder(source: Path, target: epath.Path, last: str | None) -> None:
    names = sorted(os.listdir(source), key=lambda name: name == last)
    with _uploading(target) as bucket:
        bucket.pipe_file(os.fspath(target / _UPLOAD), "\n".join(names).encode())
        for name in names:
            bucket.put_file(os.fspath(source / name), os.fspath(target / name))
    (target / _UPLOAD).unlink(missing_ok=True)


def is_vacant(folder: epath.Path) -> bool:
    """Whether it is missing or empty, once what a killed job had staged or half uploaded there is gone."""
    if is_local(folder):
        for place in (folder, folder.parent):
            scratch.clear_abandoned(Path(place))
    elif (folder / _UPLOAD).exists():
        files = [folder / name for name in (folder / _UPLOAD).read_text().split("\n")]
        for path in [] if files[-1].exists() else [*files, folder / _UPLOAD]:
            path.unlink(missing_ok=True)
    return not folder.is_file() and all(name.startswith(scratch.PREFIX) for name in names_in(folder))


def require_empty(folder: epath.Path) -> None:
    if not is_vacant(folder):
        raise UserError(f"{folder} is not empty. Choose a new folder for `out`.")


def names_in(folder: epath.Path) -> list[str]:
    if not folder.is_dir():
        return []
    return os.listdir(folder) if is_local(folder) else [child.name for child in folder.iterdir()]


def download(path: epath.Path, local: epath.Path) -> None:
    _file_system(path).get_file(os.fspath(path), os.fspath(local))


def size_of(folder: epath.Path) -> int:
    """The bytes of all files below it. In a bucket that takes one listing."""
    return sum(file["size"] for file in _file_system(folder).find(os.fspath(folder), detail=True).values())


def versions_in(folder: epath.Path) -> dict[str, str]:
    """For each of its own files, a token that changes with it. `iterdir` may repeat an old listing."""
    found = _file_system(folder).find(os.fspath(folder), maxdepth=1, detail=True)
    return {
        posixpath.basename(path): f"{file['size']} {file.get('mtime')}"
        for path, file in sorted(found.items())
        if not path.endswith("/")  # Some tools mark a folder with an empty object.
    }


@contextlib.contextmanager
def _uploading(path: epath.Path) -> Iterator[Any]:
    try:
        yield _file_system(path)
    except FileNotFoundError as error:  # Its message is a bare URL.
        raise UserError(f"The bucket of {path} does not exist. Check its name, or create it.") from error


def _file_system(path: epath.Path) -> Any:
    # The very one that `epath` uses, or the listings that it caches would go stale.
    return fsspec_backend.fs(path)


def write_json(path: epath.Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, as_json(content), durable=True)


def read_versioned_json(path: epath.Path, newest_version: int, **required: Any) -> dict[str, Any]:
    """`required` has the type of each key that the reader relies on, as in `starts=list[dict]`."""
    import pydantic  # `--help` does without it.

    try:
        content = read_json(path, newest_version)
    except ConversionError as error:
        raise UserError(str(error)) from error
    for key, kind in required.items():
        try:
            pydantic.TypeAdapter(kind).validate_python(content[key], strict=True)
        except (KeyError, pydantic.ValidationError) as error:
            raise damaged(path, f"{key} is missing or has a wrong value") from error
    return content


def damaged(path: epath.Path, fault: str) -> UserError:
    return UserError(f"{path} is damaged or was edited: {fault}. Put back the file as it was written.")


def write_csv(path: epath.Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    write_atomically(path, as_csv(header, rows))


def as_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        return (
            f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
        )

    text = io.StringIO()
    csv.writer(text).writerows([header, *([inert(cell) for cell in row] for row in rows)])
    return text.getvalue().encode()
