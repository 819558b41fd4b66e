"""From what a user gives as data to a recipe that lists it, and to its cases."""

from collections.abc import Sequence
from typing import NamedTuple

from medseg_jax.config.recipes import override, with_folders
from medseg_jax.config.settings import DataSettings, Recipe
from medseg_jax.data.case import Case
from medseg_jax.data.layouts import read_cases
from medseg_jax.data.records import Data, as_sequence, is_path, read_records
from medseg_jax.data.scales import with_scale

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


def list_data(
    settings: DataSettings, records: Sequence[object] | None = None, decide: bool = True
) -> list[Listing]:
    """With `decide`, for a model that has no rule for intensities yet, each data set gets its own."""
    if records is not None:
        listings = [Listing(RECORDS, read_records(records, settings))]
    else:
        listings = [Listing(folder.path, read_cases(folder, settings)) for folder in settings.folders]
    if not decide:
        return listings
    listings = [Listing(name, with_scale(cases, records is not None)) for name, cases in listings]
    if {cases[0].window for _, cases in listings} != {None, "robust"}:
        return listings
    # The model will stretch every new image, so it learns from stretched pictures too.
    return [
        Listing(name, [case if case.source else case.but(window="robust") for case in cases])
        for name, cases in listings
    ]


def with_words(recipe: Recipe, listings: Sequence[Listing]) -> Recipe:
    """Note in the recipe what prediction will need of each folder.

    That is the one word of a folder that sets keys of the model, so that the word alone finds them later,
    and how its pixels were read.
    """
    if not recipe.data.folders:
        return override(recipe, {"data.window": listings[0].cases[0].window})
    entries = [folder.model_dump() for folder in recipe.data.folders]
    for entry, (_, cases) in zip(entries, listings, strict=False):
        words = {prompt for case in cases for prompt in case.prompts}
        if len(words) == 1 and cases[0].model_settings:
            entry["text"] = words.pop()
        for key in ("window", "ignore"):
            if (own := getattr(cases[0], key)) != getattr(recipe.data, key):
                entry[key] = own
    return override(recipe, {"data.folders": entries})
