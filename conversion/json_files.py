"""JSON files of settings. Ours, the application's included, state a `format_version`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from conversion.errors import ConversionError


class Readable(Protocol):
    def read_bytes(self) -> bytes: ...


def read_json(path: Readable, newest_version: int | None = None) -> dict[str, Any]:
    """With a `newest_version`, the file must state that one or an earlier one."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConversionError(f"{path} is not valid JSON ({error}). Fetch it again.") from error
    if not isinstance(content, dict):
        raise ConversionError(f"{path} holds no settings. Fetch it again.")
    if newest_version is None:
        return content
    if (found := content.get("format_version")) is None:
        raise ConversionError(f"{path} is damaged, or was not written by medseg: it has no format_version.")
    if found not in range(1, newest_version + 1):
        raise ConversionError(
            f"{path} has format {found}, and this release reads {newest_version}. Upgrade medseg-jax."
        )
    return content


def as_json(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_bytes(as_json(content))
