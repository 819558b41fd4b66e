"""Files that grow as a run goes on."""

import json
import time
from typing import Any

from etils import epath

from medseg_jax.files import is_local, naming_errors, write_atomically

Line = dict[str, Any]
_UPLOAD_SECONDS = 5


def read_lines(path: epath.Path) -> list[Line]:
    """A last line without its newline was cut short by a crash, and is left out."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class GrowingFile:
    def __init__(self, path: epath.Path, beginning: bytes = b"") -> None:
        self._path, self._pieces = path, [beginning]
        self._upload()

    def write(self, content: bytes) -> None:
        if is_local(self._path):
            with naming_errors(self._path), self._path.open("ab") as file:
                file.write(content)
            return
        # Objects in a bucket cannot be appended to.
        self._pieces.append(content)
        if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self._upload()

    def flush(self) -> None:
        if not is_local(self._path):
            self._upload()

    def _upload(self) -> None:
        write_atomically(self._path, b"".join(self._pieces))
        self._uploaded = time.monotonic()


class Log(GrowingFile):
    """A JSON line for each step or epoch."""

    def __init__(self, path: epath.Path, up_to_step: int) -> None:
        """Lines after `up_to_step` are dropped: a resumed run is about to repeat those steps."""
        super().__init__(path, b"".join(_encode(x) for x in read_lines(path) if x["step"] <= up_to_step))

    def append(self, line: Line) -> None:
        self.write(_encode(line))


def _encode(line: Line) -> bytes:
    return (json.dumps(line) + "\n").encode()
