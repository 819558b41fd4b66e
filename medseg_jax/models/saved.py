"""The portable model folder. docs/formats.md describes it."""

import dataclasses
import hashlib
import types
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from medseg_jax.config.recipes import override
from medseg_jax.config.settings import Recipe
from medseg_jax.errors import UserError
from medseg_jax.storage.files import PathLike, absolute, read_versioned_json, write_atomically, write_json
from medseg_nn.masks import Tree, merge

FORMAT_VERSION = 1
DESCRIPTION, _WEIGHTS = "model.json", "weights.safetensors"
# Begins the source of a base that lies in the model's own folder, and moves with it.
INSIDE = "./"
Path = tuple[str, ...]
_NONE: Mapping[str, Any] = types.MappingProxyType({})


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """`seen` has the digests of the images that it was trained and validated on, by split.

    `digest` is the SHA-256 of its weights file.
    """

    folder: epath.Path
    recipe: Recipe
    description: dict[str, Any]
    seen: dict[str, list[str]]
    variables: Tree
    digest: str


class BaseReference(NamedTuple):
    """`record` identifies a pretrained model. `paths` are the variables that still have its values."""

    record: dict[str, Any]
    paths: Set[Path]


class Provenance(NamedTuple):
    """`frozen_encoders` has the parameters of parts that run outside `apply`, and `files` further texts."""

    preprocessing: Mapping[str, Any]
    architecture: Mapping[str, Any] = _NONE
    bases: Mapping[str, BaseReference] = _NONE
    frozen_encoders: Tree = _NONE
    files: Mapping[str, str] = _NONE

    def description(self) -> dict[str, Any]:
        records = {key: base.record for key, base in self.bases.items()}
        return {
            "architecture": dict(self.architecture),
            "preprocessing": self.preprocessing,
            "bases": records,
        }

    def base_hashes(self) -> dict[str, str]:
        return {key: base.record["sha256"] for key, base in self.bases.items()}

    def whole(self, variables: Tree) -> dict[str, Any]:
        return {"batch_stats": {}} | merge(variables, {"params": dict(self.frozen_encoders)})

    def to_store(self, variables: Tree, changed: Tree) -> Tree:
        """All that no base supplies: of the model's `variables`, and whatever has `changed` since."""
        supplied = {path for base in self.bases.values() for path in base.paths}
        own = {
            path: leaf for path, leaf in flatten_dict(self.whole(variables)).items() if path not in supplied
        }
        return merge(unflatten_dict(own), changed)


def write_saved_model(
    folder: epath.Path,
    recipe: Recipe,
    description: Mapping[str, Any],
    variables: Tree,
    files: Mapping[str, str],
    seen: Mapping[str, Sequence[str]],
) -> None:
    tensors = {path: np.asarray(leaf, order="C") for path, leaf in flatten_dict(variables, sep="/").items()}
    write_atomically(folder / _WEIGHTS, safetensors.numpy.save(tensors), durable=True)
    for name, text in files.items():
        write_atomically(folder / name, text, durable=True)

    # A base in another folder is recorded by its absolute path, so the model loads from any directory.
    recipe = _with_sources(recipe, description["bases"])
    content = {
        "format_version": FORMAT_VERSION,
        "recipe": recipe.model_dump(mode="json"),
        "model": description,
    }
    write_json(folder / DESCRIPTION, content | {"seen": seen})


def read_model_folder(location: PathLike, parse_recipe: Callable[[Mapping[str, Any]], Recipe]) -> SavedModel:
    """`location` is a model's folder, or a run, which stands for its best model."""
    path = absolute(location)
    folder = next((f for f in (path, path / "model") if (f / DESCRIPTION).is_file()), None)
    if folder is None:
        raise UserError(f"{path} holds no trained model. Give a run that has finished an epoch.")
    content = read_versioned_json(folder / DESCRIPTION, FORMAT_VERSION)
    try:
        tensors = safetensors.numpy.load(weights := (folder / _WEIGHTS).read_bytes())
    except safetensors.SafetensorError as error:
        raise UserError(f"{folder / _WEIGHTS} is truncated or damaged ({error}). Copy it again.") from error
    bases = content["model"]["bases"]
    for base in bases.values():
        if base["source"].startswith(INSIDE):
            base["source"] = str(folder / base["source"].removeprefix(INSIDE))
    recipe = _with_sources(parse_recipe(content["recipe"]), bases)
    variables, digest = unflatten_dict(tensors, sep="/"), hashlib.sha256(weights).hexdigest()
    return SavedModel(folder, recipe, content["model"], content["seen"], variables, digest)


def _with_sources(recipe: Recipe, bases: Mapping[str, Any]) -> Recipe:
    return override(recipe, {f"model.{key}": base["source"] for key, base in bases.items()})
