"""From a study and `--set` to each row's recipes, and how those depart from the paper's."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from medseg_jax.config.recipes import Flat, flatten, forbidden_changes, override, settings_of
from medseg_jax.config.roles import Occasion, Role
from medseg_jax.config.settings import Recipe
from medseg_jax.errors import UserError
from medseg_jax.models.registry import load_recipe
from medseg_jax.studies.definition import Row, Study, load_study

_ADAPT = "adapt."


@dataclasses.dataclass(frozen=True)
class Settings:
    """`paper` is the family's own recipe. `adapt_changes` are for the second stage alone."""

    study: Study
    base: Recipe
    paper: Recipe
    adapt_changes: Flat
    changes: Flat

    @classmethod
    def of(cls, source: str, overrides: Mapping[str, Any]) -> Self:
        changes = dict(overrides)
        seeds = changes.pop("seeds", changes.pop("seed", None))
        study = load_study(source, {} if seeds is None else {"seeds": seeds})
        paper = load_recipe(load_recipe(study.recipe).model.family)
        recipe = changes.pop("recipe", None) or study.recipe
        if (family := load_recipe(recipe).model.family) != paper.model.family:
            raise UserError(f"{source} studies {paper.model.family}, but {recipe} is a {family} recipe.")

        adapt_changes = {}
        if any(row.adapt for row in study.rows):
            staged = [key for key in changes if key.startswith(_ADAPT) or key == "data.shots"]
            adapt_changes = {key.removeprefix(_ADAPT): changes.pop(key) for key in staged}
        varied = {key for row in study.rows for key in row.set} | {"init"}
        if clash := sorted(varied & {*changes, *adapt_changes}):
            raise UserError(f"The study {source} chooses {clash[0]} itself. Leave out that --set.")
        base = load_recipe(recipe, changes)
        if base.init:
            raise UserError(f"{recipe} has an init, whose model may have seen the test images. Remove it.")
        if base.data.shots and any(row.share < 1 for row in study.rows):
            raise UserError(f"The study {source} chooses how many images train. Unset data.shots.")
        return cls(study, base, paper, adapt_changes, changes)

    def recipe(self, row: Row) -> Recipe:
        try:
            return override(self.base, row.set)
        except UserError as error:
            raise UserError(f"In the row {row.name}: {error}") from None

    def adaptation(self, row: Row) -> Recipe:
        """The row's recipe, with what its `adapt` recipe changes in the paper's."""
        first = self.recipe(row)
        recipe = override(first, self._adapted(row) | self.changes | self.adapt_changes)
        moved = [
            f"model.{key}" for key, source in recipe.model.bases.items() if source != first.model.bases[key]
        ]
        if fixed := forbidden_changes(first, recipe, Occasion.INIT) + moved:
            raise UserError(f"The row {row.name} cannot change {fixed[0]} when it adapts a trained model.")
        # With one validation, at the end, the target's other labels cannot choose the model.
        return override(recipe, {"train.validate_every_epochs": recipe.train.epochs})

    def departures(self, row: Row) -> list[str]:
        recipe, paper = self.recipe(row), override(self.paper, row.set)
        found = _describe(recipe, paper)
        if row.adapt:
            ours = self.adaptation(row)
            once = {"train.validate_every_epochs": ours.train.validate_every_epochs}
            later = _describe(ours, override(paper, self._adapted(row) | once))
            found += [f"In adaptation, {text}" for text in later if text not in found]
        return found

    def _adapted(self, row: Row) -> Flat:
        return _differences(load_recipe(str(row.adapt)), self.paper)


def shaping_settings(recipe: Recipe, bases: Mapping[str, str]) -> list[tuple[str, Any]]:
    """What names a run. Defaults are left out, so that a key which a later release adds renames none.

    Pretrained models count by the hashes of their weights, `bases`, so they may move.
    """
    settings = flatten(recipe.model_dump(mode="json", exclude_defaults=True))
    shaping = {key: value for key, value in settings.items() if recipe.role_of(key).shapes_result}
    return sorted((shaping | {f"model.{key}": bases.get(key) for key in recipe.model.bases}).items())


def _differences(recipe: Recipe, other: Recipe) -> Flat:
    ours, theirs = settings_of(recipe), settings_of(other)
    ignored = {"seed", "data.folders", *(key for key in ours if recipe.role_of(key) is Role.MACHINE)}
    return {key: value for key, value in ours.items() if value != theirs.get(key) and key not in ignored}


def _describe(recipe: Recipe, paper: Recipe) -> list[str]:
    def shown(value: object) -> object:
        return "unset" if value is None else value

    theirs = _differences(paper, recipe)
    return [f"{k} is {shown(v)}, not {shown(theirs.get(k))}." for k, v in _differences(recipe, paper).items()]
