"""Files that grow as a run goes on."""

import contextlib
import json
import os
from typing import Any

from etils import epath

from medseg_jax.storage.files import is_local, naming_errors, write_atomically

Line = dict[str, Any]


def read_lines(path: epath.Path) -> list[Line]:
    """Lines that a crash cut short, or filled with zeros, are left out."""
    lines = []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
        with contextlib.suppress(ValueError):
            lines.append(json.loads(line))
    return lines


class GrowingFile:
    """Any thread may write, while one flushes. A bucket sees what was written only after a flush."""

    def __init__(self, path: epath.Path, beginning: bytes = b"") -> None:
        self._path, self._pieces = path, [beginning]
        self._upload()
        # Kept open, so that once a later job has replaced the file, this one writes to nothing.
        self._file = open(path, "ab", buffering=0) if is_local(path) else None  # noqa: SIM115

    def write(self, content: bytes) -> None:
        if self._file:
            with naming_errors(self._path):
                while content:  # A disk that is filling up takes a part.
                    content = content[self._file.write(content) :]
            return
        # Objects in a bucket cannot be appended to.
        self._pieces.append(content)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def flush(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())
        elif len(self._pieces) > self._uploaded:
            self._upload()

    def _upload(self) -> None:
        self._uploaded = len(self._pieces)
        write_atomically(self._path, b"".join(self._pieces[: self._uploaded]), durable=True)


class Log(GrowingFile):
    """A JSON line for each step or epoch."""

    def __init__(self, path: epath.Path, up_to_step: int) -> None:
        """Lines after `up_to_step` are dropped: a resumed run is about to repeat those steps."""
        super().__init__(path, b"".join(_encode(x) for x in read_lines(path) if x["step"] <= up_to_step))

    def append(self, line: Line) -> None:
        self.write(_encode(line))


def _encode(line: Line) -> bytes:
    return (json.dumps(line) + "\n").encode()
