"""From a recipe's data folders to cases."""

from collections.abc import Sequence

from medseg_jax.data.case import Case
from medseg_jax.data.layouts import read_cases
from medseg_jax.errors import UserError
from medseg_jax.models.protocol import Model
from medseg_jax.recipes import override
from medseg_jax.settings import DataSettings, Recipe


def read_folders(settings: DataSettings) -> list[list[Case]]:
    return [read_cases(folder, settings) for folder in settings.folders]


def with_words(recipe: Recipe, folders: Sequence[Sequence[Case]]) -> Recipe:
    """Note in the recipe what prediction will need of each folder.

    That is the one word of a folder that sets β, σ or ℓ, so that the word alone finds them later, and the
    window that a TFDS data set was prepared with.
    """
    entries = [folder.model_dump() for folder in recipe.data.folders]
    for entry, cases in zip(entries, folders, strict=True):
        words = {prompt for case in cases for prompt in case.prompts}
        if len(words) == 1 and any(value is not None for value in cases[0].bottleneck):
            entry["text"] = words.pop()
        if cases[0].record and cases[0].window != recipe.data.window:
            entry["window"] = cases[0].window
    return override(recipe, {"data.folders": entries})


def require_prompts(cases: Sequence[Case], model: Model) -> None:
    if silent := [case.image for case in cases if model.reads_prompt(case) and not case.prompts]:
        others = f", nor have {len(silent) - 1} other images" if len(silent) > 1 else ""
        raise UserError(
            f"{silent[0]} has no prompt{others}. Give each one in a table with the columns image and text, "
            "or give one for all with --set data.text=..."
        )
