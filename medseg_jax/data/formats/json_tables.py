"""JSON in the shapes that people and pandas give a table."""

import collections
import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from medseg_jax.data.formats.grids import Grid, Line, limit_repeats
from medseg_jax.data.formats.headings import meaning_of, names_a_file
from medseg_jax.data.formats.split_names import split_named
from medseg_jax.errors import UserError

Entry = dict[str, Any]


def json_grid(path: epath.Path, content: bytes) -> Grid | None:
    """A header and the numbered entries, or None if it is no table."""
    repeated: list[str] = []

    def as_object(pairs: list[tuple[str, Any]]) -> Entry:
        if len(entry := dict(pairs)) < len(pairs):
            repeated.append(collections.Counter(key for key, _ in pairs).most_common(1)[0][0])
        return entry

    def parse(text: bytes) -> Any:
        # pandas writes NaN for an empty cell.
        return json.loads(text, object_pairs_hook=as_object, parse_constant=lambda _: None)

    try:
        lines = path.suffix.lower() == ".jsonl"
        parsed = [parse(line) for line in content.splitlines() if line.strip()] if lines else parse(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}).") from error
    if not (entries := _entries(path, parsed)):
        return None
    if repeated:
        raise UserError(f"{path} has the key {repeated[0]!r} twice in one object. Give it once, with a list.")
    return Grid(_lines(path, entries))


def _entries(path: epath.Path, content: Any) -> list[Entry]:
    if _has_objects(content):
        return _objects(path, content)
    if not isinstance(content, dict) or not content:
        return []
    if 2 * sum(map(names_a_file, content)) > len(content):
        return [{"image": k, **(v if isinstance(v, dict) else {"text": v})} for k, v in content.items()]
    if splits := {key: value for key, value in content.items() if split_named(key)}:
        return _by_split(path, content, splits)
    if any(isinstance(value, str) and names_a_file(value) for value in content.values()):
        return []  # One image's annotations, as LabelMe writes them.
    if lists := [value for value in content.values() if _has_objects(value)]:
        return _objects(path, lists[0]) if len(lists) == 1 else []
    if "columns" in content and all(isinstance(content.get(key), list) for key in ("columns", "data")):
        rows = [row if isinstance(row, list) else [row] for row in content["data"]]
        return [dict(zip(map(str, content["columns"]), row, strict=False)) for row in rows]
    if any(map(meaning_of, content)) and all(isinstance(value, list | dict) for value in content.values()):
        entries: dict[str, Entry] = collections.defaultdict(dict)
        for key, column in content.items():
            for row, cell in column.items() if isinstance(column, dict) else enumerate(column):
                entries[str(row)][key] = cell
        return list(entries.values())
    return []


def _by_split(path: epath.Path, content: Entry, splits: Entry) -> list[Entry]:
    """Each split holds a table of its own, or only the names of its images."""
    entries = []
    for key, value in content.items():
        if _has_objects(value) or (key in splits and isinstance(value, dict)):
            found = _objects(path, value) if isinstance(value, list) else _without_splits(path, value)
            if key in splits or any(names_a_file(str(v)) for entry in found for v in entry.values()):
                entries += [{"split": key, **entry} for entry in found]
        # The Decathlon lists its test images by name alone, because they have no labels.
        elif key in splits and isinstance(value, list) and not _has_objects(content.get("training")):
            entries += [{"split": key, "image": name} for name in value]
    return entries


def _without_splits(path: epath.Path, content: Entry) -> list[Entry]:
    entries = [] if any(map(split_named, content)) else _entries(path, content)
    return entries or [
        {"image": k, **(v if isinstance(v, dict) else {"text": v})} for k, v in content.items()
    ]


def _has_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(entry, dict) for entry in value)


def _objects(path: epath.Path, entries: list[Any]) -> list[Entry]:
    """Anything else among them becomes an image's name, which is then found or refused."""
    return [entry if isinstance(entry, dict) else {"image": entry} for entry in entries]


def _lines(path: epath.Path, entries: list[Entry]) -> Iterator[Line]:
    """An entry's lists run in parallel, with a row for each place. Its other values hold for every row."""
    indices = {key: index for index, key in enumerate(dict.fromkeys(k for entry in entries for k in entry))}
    yield 0, {index: key for key, index in indices.items()}
    names = {key: (meaning_of(key) or [None])[0] for key in indices}
    repeats = 0
    for number, entry in enumerate(entries, start=1):
        lists = {key: value for key, value in entry.items() if isinstance(value, list) and len(value) > 1}
        lengths = {
            key: len(value)
            for key, value in lists.items()
            if names[key] in ("image", "mask", "text") or names_a_file(str(value[0]))
        }
        if len(set(lengths.values())) > 1:
            counts = " and ".join(f"{length} of {key}" for key, length in lengths.items())
            raise UserError(
                f"{path}, row {number} lists {counts}. Write an object for each that go together."
            )
        count = max(lengths.values(), default=1)
        limit_repeats(path, repeats := repeats + (count - 1) * len(entry))
        parallel = {indices[key]: value for key, value in lists.items() if len(value) == count}
        shared = {indices[key]: _as_one(value) for key, value in entry.items()}
        for place in range(count):
            yield number, shared | {index: value[place] for index, value in parallel.items()}


def _as_one(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return value[0] if len(value) == 1 else ",".join(map(str, value))
