"""JSON in the shapes that people and pandas give a table."""

import itertools
import json
from collections.abc import Callable
from typing import Any

from etils import epath

from medseg_jax.data.formats.images import IMAGE_SUFFIXES
from medseg_jax.data.formats.split_names import SPLIT_NAMES
from medseg_jax.errors import UserError


def json_grid(path: epath.Path, is_column: Callable[[str], bool]) -> list[tuple[int, list[str]]]:
    """A header and the numbered entries, or nothing if it is no table. A list of cells gives a row each."""
    try:
        content = path.read_bytes()
        lines = path.suffix.lower() == ".jsonl"
        parsed = [json.loads(x) for x in content.splitlines() if x.strip()] if lines else json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}).") from error
    entries = _entries(parsed, is_column)
    header = list(dict.fromkeys(key for entry in entries for key in entry))
    known, grid = set(filter(is_column, header)), [(0, header)] if entries else []
    for number, entry in enumerate(entries, start=1):
        cells = [entry.get(key) for key in header]
        choices = [
            (cell or [None]) if key in known and isinstance(cell, list) else [cell]
            for key, cell in zip(header, cells, strict=True)
        ]
        for row in itertools.product(*choices):
            if nested := [k for k, c in zip(header, row, strict=True) if k in known and isinstance(c, dict)]:
                raise UserError(f"{path}, row {number}: {nested[0]} holds an object. Write it as text.")
            grid.append((number, ["" if cell is None else str(cell) for cell in row]))
    return grid


def _entries(content: Any, is_column: Callable[[str], bool]) -> list[dict[str, Any]]:
    if _is_list_of_objects(content):
        return content
    if not isinstance(content, dict) or not content:
        return []
    if all(key.lower().endswith(IMAGE_SUFFIXES) for key in content):
        return [{"image": k, **(v if isinstance(v, dict) else {"text": v})} for k, v in content.items()]
    if lists := {key: value for key, value in content.items() if _is_list_of_objects(value)}:
        if any(key.lower() in SPLIT_NAMES for key in lists):
            return [{"split": key, **entry} for key, entries in lists.items() for entry in entries]
        return next(iter(lists.values())) if len(lists) == 1 else []
    if any(map(is_column, content)) and all(isinstance(value, list | dict) for value in content.values()):
        columns = {k: v if isinstance(v, dict) else dict(enumerate(v)) for k, v in content.items()}
        rows = dict.fromkeys(row for column in columns.values() for row in column)
        return [{key: column.get(row) for key, column in columns.items()} for row in rows]
    return []


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(entry, dict) for entry in value)
