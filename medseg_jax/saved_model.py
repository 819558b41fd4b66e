"""The portable model folder. docs/formats.md describes it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from medseg_jax.errors import UserError
from medseg_jax.files import PathLike, absolute, read_versioned_json, write_atomically, write_json
from medseg_jax.models.protocol import Model
from medseg_jax.recipes import override
from medseg_jax.settings import Recipe
from medseg_nn.masks import Tree, merge

FORMAT_VERSION = 1
_DESCRIPTION, _WEIGHTS = "model.json", "weights.safetensors"
# Begins the source of a base that lies in the model's own folder, and moves with it.
INSIDE = "./"


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """`seen` has the digests of the images that it was trained and validated on, by split."""

    folder: epath.Path
    recipe: Recipe
    description: dict[str, Any]
    seen: dict[str, list[str]]
    variables: Tree


def save_model(
    folder: epath.Path, model: Model, recipe: Recipe, trained: Tree, seen: Mapping[str, list[str]]
) -> None:
    """`trained` has the `params` that training changed, and the `batch_stats`."""
    variables = merge({"params": model.sourceless()}, trained)
    write_saved_model(folder, recipe, model.description(), variables, model.files(), seen)


def write_saved_model(
    folder: epath.Path,
    recipe: Recipe,
    description: Mapping[str, Any],
    variables: Tree,
    files: Mapping[str, str],
    seen: Mapping[str, list[str]],
) -> None:
    tensors = {path: np.asarray(leaf, order="C") for path, leaf in flatten_dict(variables, sep="/").items()}
    write_atomically(folder / _WEIGHTS, safetensors.numpy.save(tensors), durable=True)
    for name, text in files.items():
        write_atomically(folder / name, text, durable=True)

    # A base in another folder is recorded by its absolute path, so the model loads from any directory.
    recipe = _naming(recipe, description["bases"])
    content = {
        "format_version": FORMAT_VERSION,
        "recipe": recipe.model_dump(mode="json"),
        "model": description,
    }
    write_json(folder / _DESCRIPTION, content | {"seen": seen})


def read_saved_model(location: PathLike) -> SavedModel:
    """`location` is a model's folder, or a run, which stands for its best model."""
    path = absolute(location)
    folder = next((f for f in (path, path / "model") if (f / _DESCRIPTION).is_file()), None)
    if folder is None:
        raise UserError(
            f"{path} holds no trained model. Give the --out folder of `medseg train`, after an epoch."
        )
    content = read_versioned_json(folder / _DESCRIPTION, FORMAT_VERSION)
    try:
        tensors = safetensors.numpy.load((folder / _WEIGHTS).read_bytes())
    except safetensors.SafetensorError as error:
        raise UserError(f"{folder / _WEIGHTS} is truncated or damaged ({error}). Copy it again.") from error
    bases = content["model"]["bases"]
    for base in bases.values():
        if base["source"].startswith(INSIDE):
            base["source"] = str(folder / base["source"].removeprefix(INSIDE))
    recipe = _naming(Recipe.model_validate(content["recipe"]), bases)
    return SavedModel(folder, recipe, content["model"], content["seen"], unflatten_dict(tensors, sep="/"))


def _naming(recipe: Recipe, bases: Mapping[str, Any]) -> Recipe:
    return override(recipe, {f"model.{key}": base["source"] for key, base in bases.items()})
