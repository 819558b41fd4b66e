"""A run's `splits.csv`. A run that has begun keeps those splits, however they would be drawn today."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from etils import epath

from medseg_jax.data.splits import Splits, with_validation
from medseg_jax.data.store import Example
from medseg_jax.storage.files import write_csv

_FILE, _COLUMNS = "splits.csv", ("split", "name", "image")
# An image's name and the parts of its path.
Place = tuple[str, ...]


def write_splits(run: epath.Path, splits: Splits) -> None:
    rows = [(name, e.case.name, e.case.image) for name, examples in splits.items() for e in examples]
    write_csv(run / _FILE, _COLUMNS, rows)


def read_splits(run: epath.Path) -> dict[Place, str]:
    text = (run / _FILE).read_text("utf-8") if (run / _FILE).exists() else ""
    rows = csv.reader(io.StringIO(text))
    return {_place(*row[1:]): row[0] for row in rows if len(row) == len(_COLUMNS) and tuple(row) != _COLUMNS}


def place_of_example(example: Example) -> Place:
    return _place(example.case.name, str(example.case.image))


def splits_as_stored(
    validated: Iterable[Sequence[str]], data_sets: Sequence[Sequence[Example]]
) -> Iterator[list[Splits]]:
    """Guesses from the places that `validated`. The data may have moved, so each heeds less of the paths."""
    stored, tried = [tuple(place) for place in validated], []
    free = [_free_places(examples) for examples in data_sets]
    for depth in range(max(map(len, stored), default=1) - 1, -1, -1):
        wanted = {_end(place, depth) for place in stored}
        drawn = [{index for index, place in own.items() if _end(place, depth) in wanted} for own in free]
        if drawn not in tried:
            tried.append(drawn)
            yield list(map(with_validation, data_sets, drawn))


def _free_places(examples: Sequence[Example]) -> dict[int, Place]:
    if any(example.case.split == "val" for example in examples):
        return {}
    return {i: place_of_example(e) for i, e in enumerate(examples) if e.case.split != "test"}


def _place(name: str, image: str) -> Place:
    return name.lstrip("'"), *image.lstrip("'").split("/")  # `write_csv` may have added an apostrophe.


def _end(place: Place, depth: int) -> Place:
    return place[0], *place[:0:-1][:depth]
