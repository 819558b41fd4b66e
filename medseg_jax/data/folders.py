"""From what a user gives as data to a recipe that lists it, and to its cases."""

from collections.abc import Sequence
from typing import NamedTuple

from medseg_jax.config.recipes import override, with_folders
from medseg_jax.config.settings import DataSettings, Recipe
from medseg_jax.data.case import Case
from medseg_jax.data.layouts import read_cases
from medseg_jax.data.records import Data, as_sequence, is_path, read_records

RECORDS = "the list of records"


class Listing(NamedTuple):
    """The cases of one folder, or of a program's records. `name` is for messages."""

    name: str
    cases: list[Case]


def with_data(recipe: Recipe, data: Data | None) -> tuple[Recipe, Sequence[object] | None]:
    """The recipe with the folders in `data`, or else with none and the records. None keeps its own."""
    items = [] if data is None else [data] if is_path(data) else as_sequence(data, "`data`")
    if data is None or (is_path(items[0]) and all(map(is_path, items))):
        return with_folders(recipe, items), None
    return override(recipe, {"data.folders": []}), items


def list_data(settings: DataSettings, records: Sequence[object] | None = None) -> list[Listing]:
    if records is not None:
        return [Listing(RECORDS, read_records(records, settings))]
    return [Listing(folder.path, read_cases(folder, settings)) for folder in settings.folders]


def with_words(recipe: Recipe, listings: Sequence[Listing]) -> Recipe:
    """Note in the recipe what prediction will need of each folder.

    That is the one word of a folder that sets keys of the model, so that the word alone finds them later,
    and the window that a TFDS data set was prepared with.
    """
    entries = [folder.model_dump() for folder in recipe.data.folders]
    for entry, (_, cases) in zip(entries, listings, strict=False):
        words = {prompt for case in cases for prompt in case.prompts}
        if len(words) == 1 and cases[0].model_settings:
            entry["text"] = words.pop()
        if cases[0].source and cases[0].window != recipe.data.window:
            entry["window"] = cases[0].window
    return override(recipe, {"data.folders": entries})
