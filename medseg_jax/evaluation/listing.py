"""Which of training's settings hold for the data that `evaluate` is given."""

from collections.abc import Mapping, Sequence
from typing import Any

from medseg_jax.config.recipes import override, place_of
from medseg_jax.config.settings import Recipe
from medseg_jax.data.folders import Listing, list_data, with_data
from medseg_jax.data.formats.tables import clean_prompt
from medseg_jax.data.records import Data
from medseg_jax.data.windows import window_for_new_images
from medseg_jax.errors import UserError


def list_for_scoring(trained: Recipe, data: Data, overrides: Mapping[str, Any]) -> tuple[Recipe, Listing]:
    """The recipe as it applies to the data, and its cases.

    New data gets the window that `predict` would give it, which may be undecided. It keeps its own prompts,
    and takes training's `data.text` only if it has none. A listed folder is read as in training.
    """
    recipe, records = _recipe_for(trained, data, overrides)
    known = {place_of(folder.path) for folder in trained.data.folders}
    is_new = known.isdisjoint(place_of(folder.path) for folder in recipe.data.folders)
    default = recipe.data.text if is_new and "data.text" not in overrides else None
    changes = {"window": window_for_new_images(trained)} if is_new else {}
    settings = recipe.data.model_copy(update=changes | ({} if default is None else {"text": None}))
    ((name, cases),) = list_data(settings, records, decide=not is_new)

    if default is not None and any(case.prompts for case in cases):
        recipe = override(recipe, {"data.text": None})
    elif default is not None:
        cases = [case.but(prompts=(clean_prompt(default, "data.text"),)) for case in cases]
    elif overrides.get("data.text") is not None:  # As in `predict`, it wins over a ready-made map.
        cases = [case.but(attribution=None) for case in cases]
    return recipe, Listing(name, cases)


def _recipe_for(
    trained: Recipe, data: Data, overrides: Mapping[str, Any]
) -> tuple[Recipe, Sequence[object] | None]:
    """A folder that the model trained on keeps its own settings, except where the `overrides` set them."""
    recipe, records = with_data(trained, data)
    # `model.text` names an encoder, and has nothing to do with a folder's `text`.
    unset = {
        key.rpartition(".")[2] for key in overrides.keys() - {f"model.{key}" for key in trained.model.bases}
    }
    entries = [folder.model_dump() for folder in recipe.data.folders]
    entries = [entry | {key: None for key in entry if key in unset} for entry in entries]
    if len({entry["path"] for entry in entries}) > 1:
        raise UserError("One `data` folder is scored at a time.")
    if any(entry != entries[0] for entry in entries):
        raise UserError(
            f"The model trained on {entries[0]['path']} in several ways. Choose with `data.label=...`."
        )
    return override(recipe, {"data.folders": entries[:1]}), records
