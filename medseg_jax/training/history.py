"""Logs with a JSON line per step or epoch."""

import json
import time
from typing import Any

from etils import epath

from medseg_jax.files import is_local, write_atomically

Line = dict[str, Any]
_UPLOAD_SECONDS = 5


def read_lines(path: epath.Path) -> list[Line]:
    """A last line without its newline was cut short by a crash, and is left out."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Log:
    def __init__(self, path: epath.Path, up_to_step: int) -> None:
        """Lines after `up_to_step` are dropped: a resumed run is about to repeat those steps."""
        self._path = path
        self._lines = [json.dumps(line) + "\n" for line in read_lines(path) if line["step"] <= up_to_step]
        self._upload()

    def append(self, line: Line) -> None:
        text = json.dumps(line) + "\n"
        if is_local(self._path):
            with self._path.open("a") as file:
                file.write(text)
            return
        # Objects in a bucket cannot be appended to.
        self._lines.append(text)
        if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self._upload()

    def flush(self) -> None:
        if not is_local(self._path):
            self._upload()

    def _upload(self) -> None:
        write_atomically(self._path, "".join(self._lines))
        self._uploaded = time.monotonic()
