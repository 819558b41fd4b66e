"""Where a model meets a data set: its prompts are checked, and its images prepared and split."""

from collections.abc import Mapping, Sequence

from medseg_jax.config.settings import Recipe
from medseg_jax.data.case import Case, shared_patients
from medseg_jax.data.folders import Listing
from medseg_jax.data.formats.split_names import SPLITS
from medseg_jax.data.splits import Splits, as_seen, choose_splits, require_targets
from medseg_jax.data.store import Example, first_prompts, prepare, rows_of
from medseg_jax.errors import UserError
from medseg_jax.models.model import Model
from medseg_jax.runtime.console import say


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


def training_splits(
    model: Model, recipe: Recipe, listings: Sequence[Listing], seen: Mapping[str, Sequence[str]] | None
) -> Splits:
    """Of all the data sets together. `seen` has the images that the model has met. A collective."""
    usable = [case for _, cases in listings for case in cases if case.split != "test"]
    require_prompts(usable, model)
    if not recipe.data.shots:  # A missing CLIP or an overlong prompt need not wait for the images.
        prepare_prompts_of(usable, model)
    splits: Splits = {name: [] for name in SPLITS}
    for name, cases in listings:
        # Published splits must stay usable as they are.
        if shared := list(shared_patients(cases)):
            say(f"Scores will be too high. {shared[0]} `medseg data check` lists all {len(shared)}.")
        examples = prepare(cases, model.preprocessing)
        own = choose_splits(name, examples, recipe.data, recipe.seed, as_seen(seen) if seen else None)
        if len(listings) == 1 or cases[0].label:  # One folder among several may be of normal images.
            require_targets(name, own["train"], recipe.seed)
        for split, part in own.items():
            splits[split] += part
    return splits
