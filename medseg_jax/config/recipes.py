"""Recipes as flat keys: reading, checking, changing and comparing them."""

import fnmatch
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import pydantic
import yaml

from medseg_jax.config.roles import Occasion, Role
from medseg_jax.config.settings import DataSettings, Folder, ModelSettings, OpenSchema, Recipe, Schema
from medseg_jax.config.yaml_files import locate, read_yaml
from medseg_jax.errors import UserError, suggest
from medseg_jax.storage.files import PathLike
from medseg_jax.storage.hashes import fingerprint
from medseg_jax.storage.links import data_path

Flat = dict[str, Any]
S = TypeVar("S", bound=Schema)
READING_DATA = ("data.text", "data.prompts", "data.label", "data.ignore", "data.window")
_HIDDEN = "hidden://"


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Flat:
    """`{"train": {"epochs": 1}}` as `{"train.epochs": 1}`. Paths become text."""
    if not isinstance(nested, Mapping):
        raise UserError(f'Settings must be a dictionary, as in {{"train.epochs": 10}}, not {nested!r}.')
    flat: Flat = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return flat


def settings_of(recipe: Recipe) -> Flat:
    return flatten(recipe.model_dump(mode="json"))


def read_recipe(source: str, built_in: Mapping[str, str], descendants: tuple[str, ...] = ()) -> Flat:
    """The keys of a built-in recipe or a YAML file, with those of the recipes that it extends."""
    content = read_yaml("recipe", source, built_in, descendants)
    if not isinstance(content, dict):
        raise UserError(f"{source} is not a recipe. It should hold keys, starting with `extends: l3seg`.")

    # A section whose keys are all commented out is empty, not unset.
    content = {key: value for key, value in content.items() if value is not None or key == "init"}
    if (parent := content.pop("extends", None)) is None:
        return flatten(content)
    return read_recipe(locate(parent, built_in, source), built_in, (*descendants, source)) | flatten(content)


def validate(flat: Flat, model_settings: type[ModelSettings]) -> Recipe:
    sections = {name: field.annotation for name, field in Recipe.model_fields.items()}
    nested = _nest(flat, sections | {"model": model_settings})
    model, data = _checked(model_settings, nested["model"], "model"), nested.setdefault("data", {})
    if isinstance(data.get("folders"), list | tuple):
        data["folders"] = [_checked_folder(entry, model, i) for i, entry in enumerate(data["folders"])]
    return _checked(Recipe, nested | {"model": model})


def data_settings(overrides: Mapping[str, Any]) -> DataSettings:
    """For work that has no model, and so no other section, and that draws no split."""
    content = _nest(flatten(overrides), {"data": DataSettings}).get("data", {})
    refuse_unused(overrides, READING_DATA, "how data is read")
    return _checked(DataSettings, content, "data")


def override(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    return validate(flatten(recipe.model_dump()) | flatten(overrides), type(recipe.model))


def forbidden_changes(before: Recipe, after: Recipe, occasion: Occasion) -> list[str]:
    """The keys that differ, though they may not."""
    old, new = settings_of(before), settings_of(after)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return [key for key in changed if not after.role_of(key).may_change(occasion)]


def override_trained(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """A trained model's recipe, changed as far as loading allows."""
    changed = override(recipe, overrides)
    if fixed := forbidden_changes(recipe, changed, Occasion.LOAD):
        raise UserError(f"{fixed[0]} was fixed by training. To change it, train a new run.")
    return changed


def refuse_unused(overrides: Mapping[str, Any], used: Collection[str], what: str) -> None:
    """`used` has the keys, or patterns such as `model.*`, that the job called `what` reads."""
    for key in flatten(overrides):
        if not any(fnmatch.fnmatchcase(key, pattern) for pattern in used):
            raise UserError(f"{key} has no effect on {what}, so leave it out. It reads {', '.join(used)}.")


def place_of(path: PathLike) -> str:
    """Stands for a path in what gets passed on. It is too short to confirm a guess at a patient's name."""
    path = os.fspath(path)
    return path if path.startswith(_HIDDEN) else _HIDDEN + fingerprint(str(data_path(path)))[:6]


def with_folders(recipe: Recipe, paths: Sequence[PathLike]) -> Recipe:
    """The recipe on the data at `paths`, or else on its own. A folder that it lists keeps its settings."""
    listed = [folder.model_dump() | {"path": _resolved(folder.path)} for folder in recipe.data.folders]
    chosen = [
        entry | {"path": path}
        for path in dict.fromkeys(str(data_path(path)) for path in paths)
        for entry in [entry for entry in listed if entry["path"] in (path, place_of(path))] or [{}]
    ]
    if not chosen and (not listed or listed[0]["path"].startswith(_HIDDEN)):
        raise UserError("There is no data to use. Give a folder as `data`.")
    return override(recipe, {"data.folders": chosen or listed})


def with_model_of(recipe: Recipe, trained: Recipe, kept: Collection[str]) -> Recipe:
    """The recipe with the model that another one `trained`, except for the `kept` keys."""
    if trained.model.family != recipe.model.family:
        raise UserError(
            f"{recipe.init} is a {trained.model.family} model, which this recipe cannot start from."
        )
    model = flatten(trained.model.model_dump(), "model.")
    fixed = [key for key in model if trained.role_of(key) in (Role.ARCHITECTURE, Role.LOCATION)]
    inherited = fixed + reading_keys(trained)
    return override(recipe, {key: model[key] for key in inherited if key not in kept})


def reading_keys(recipe: Recipe) -> list[str]:
    """The model's keys that say how it reads an image, such as M2IB's. Precision is the machine's affair."""
    keys = flatten(recipe.model.model_dump(exclude={"precision"}), "model.")
    return [key for key in keys if recipe.role_of(key) is Role.USE]


def with_bit_depth_rule(recipe: Recipe) -> Recipe:
    """For a run or model whose format is older than the recorded rules: it keeps the one that it learnt."""
    return recipe if recipe.data.window else override(recipe, {"data.window": "bit_depth"})


def to_yaml(recipe: Recipe) -> str:
    return yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _resolved(path: str) -> str:
    return path if path.startswith(_HIDDEN) else str(data_path(path))


def _nest(flat: Flat, sections: Mapping[str, Any]) -> dict[str, Any]:
    """`sections` has the type of each top-level key."""
    fields = {name: getattr(kind, "model_fields", ()) for name, kind in sections.items()}
    known = [key for name, own in fields.items() for key in [f"{name}.{each}" for each in own] or [name]]
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        is_open = bool(fields.get(section)) and issubclass(sections[section], OpenSchema)
        if key not in known and not is_open:
            raise UserError(f"{key} is not a setting. {suggest(key, known)}")
        if key in known or value is not None:
            (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def _checked_folder(entry: Any, model: ModelSettings, index: int) -> Folder:
    """The model's keys in it are checked as the model's own are."""
    where = f"data.folders.{index}"
    entry = {"path": entry} if isinstance(entry, str | os.PathLike) else entry
    folder = _checked(Folder, flatten(entry) if isinstance(entry, Mapping) else entry, where)
    own = {key: value for key, value in folder.further.items() if value is not None}
    if unknown := [key for key in own if key not in model.FOLDER_KEYS]:
        choices = [*Folder.model_fields, *model.FOLDER_KEYS]
        raise UserError(f"{where}.{unknown[0]} is not a setting. {suggest(unknown[0], choices)}")
    typed = _checked(type(model), model.model_dump() | own, where)
    return Folder(**folder.model_dump(include=set(Folder.model_fields)), **typed.model_dump(include=set(own)))


def _checked(schema: type[S], content: Any, *where: str) -> S:
    try:
        return schema.model_validate(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, (*where, *first["loc"])))
        if first["type"] == "missing":
            raise UserError(f"The recipe lacks {key}. Set it, or extend a built-in recipe.") from None
        reason = first["msg"].lower().removeprefix("value error, ")
        hint = " To unset a key, write null." if str(first["input"]).lower() in ("none", "") else ""
        raise UserError(f"{key} cannot be {first['input']!r}: {reason}.{hint}") from None
