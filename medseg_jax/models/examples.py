"""Where a model meets a data set: its prompts are checked, and its images prepared and split."""

from collections.abc import Sequence

from medseg_jax.config.settings import Recipe
from medseg_jax.data.case import Case
from medseg_jax.data.folders import Listing
from medseg_jax.data.known_patients import Seen
from medseg_jax.data.splits import (
    Splits,
    joined,
    require_some_left,
    require_targets,
    require_validation_targets,
    split_together,
    with_shots,
)
from medseg_jax.data.store import Example, first_prompts, prepare, rows_of
from medseg_jax.errors import UserError
from medseg_jax.models.model import Model


def require_prompts(cases: Sequence[Case], model: Model) -> None:
    if silent := [case.image for case in cases if model.reads_prompt(case) and not case.prompts]:
        others = f", nor have {len(silent) - 1} other images" if len(silent) > 1 else ""
        raise UserError(
            f"{silent[0]} has no prompt{others}. Give each one a text, as in a table with the columns image "
            "and text, or give one for all with `data.text=...`."
        )


def prepare_prompts_of(cases: Sequence[Case], model: Model) -> None:
    model.prepare_prompts(prompt for case in cases if model.reads_prompt(case) for prompt in case.prompts)


def load_frozen_parts(model: Model, examples: Sequence[Example]) -> None:
    """Whatever these examples need, so that its faults show now and its hash is known."""
    prepare_prompts_of([example.case for example in examples], model)
    model.batch(rows_of(examples[:1], first_prompts(examples[:1])))


def prepare_for_training(model: Model, recipe: Recipe, listings: Sequence[Listing]) -> list[list[Example]]:
    """Each data set's examples. A collective."""
    usable = [case for _, cases in listings for case in cases if case.split != "test"]
    require_prompts(usable, model)
    if not recipe.data.shots:  # A missing CLIP or an overlong prompt need not wait for the images.
        prepare_prompts_of(usable, model)
    return [prepare(cases, model.preprocessing) for _, cases in listings]


def training_splits(
    recipe: Recipe, names: Sequence[str], data_sets: Sequence[Sequence[Example]], seen: Seen
) -> Splits:
    """Of all the data sets together, for a model that has `seen` some images before. A collective."""
    parts = split_together(data_sets, recipe.data.validation_fraction, recipe.seed, seen)
    for name, examples, part in zip(names, data_sets, parts, strict=True):
        require_validation_targets(name, part)
        require_some_left(name, part)
        part |= with_shots(name, part, recipe.data.shots, recipe.seed)
        if len(names) == 1 or examples[0].case.label:  # One folder among several may be of normal images.
            require_targets(name, part["train"], recipe.seed)
    splits, together = joined(parts), " and ".join(names)
    require_targets(together, splits["train"], recipe.seed)
    if not any(map(Example.has_truth, splits["val"])):
        require_validation_targets(together, splits)
    return splits
