"""Writing and reading the portable model folder. docs/formats.md describes it."""

import contextlib
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from conversion.errors import ConversionError
from conversion.model_descriptions import Network, Training, check_description, check_network, with_checksums
from medseg_jax.config.recipes import override, with_bit_depth_rule
from medseg_jax.config.settings import Recipe
from medseg_jax.errors import UserError
from medseg_jax.models.places import find_base, note_places, records_without_paths, without_paths
from medseg_jax.models.saved import DESCRIPTION, INSIDE, TOKENIZER, SavedModel, first_not_finite
from medseg_jax.storage.files import PathLike, absolute, read_versioned_json, write_atomically, write_json
from medseg_nn.masks import Tree

FORMAT_VERSION = 2
_WEIGHTS = "weights.safetensors"
# While a model is being replaced, the checksums of the files to come.
_INCOMING = "incoming"
_REMEDY = "Copy the model's whole folder again."
ParseRecipe = Callable[[Mapping[str, Any]], Recipe]


class _Description(Training):
    model: Network
    incoming: Sequence[str] = ()


def write_saved_model(
    folder: epath.Path,
    recipe: Recipe,
    description: Mapping[str, Any],
    variables: Tree,
    files: Mapping[str, str],
    seen: Mapping[str, Sequence[str]],
    run: epath.Path | None = None,
) -> None:
    """An earlier model of the same `run` is replaced so that the folder loads at every moment."""
    tensors = {path: np.asarray(leaf, order="C") for path, leaf in flatten_dict(variables, sep="/").items()}
    if path := first_not_finite(tensors):
        raise UserError(f"{path} is not finite, so nothing was saved.")
    contents = {_WEIGHTS: safetensors.numpy.save(tensors)} | {n: text.encode() for n, text in files.items()}
    checksums, bases = {name: _sha256(content) for name, content in contents.items()}, description["bases"]
    stated = {
        "format_version": FORMAT_VERSION,
        "recipe": without_paths(recipe, bases).model_dump(mode="json"),
        "model": {**description, "bases": records_without_paths(bases)},
        "seen": {"train": [], "val": [], **seen},
    }
    note_places(recipe, bases, run)
    _announce(folder, checksums)
    for name, content in contents.items():
        write_atomically(folder / name, content, durable=True)
    write_json(folder / DESCRIPTION, with_checksums(stated, checksums))


def read_model_folder(location: PathLike, parse_recipe: ParseRecipe) -> SavedModel:
    """`location` is a model's folder, or a run, which stands for its best model."""
    path = absolute(location)
    folder = next((f for f in (path, path / "model") if (f / DESCRIPTION).is_file()), None)
    if folder is None:
        raise UserError(f"{path} holds no trained model. Give a run that has finished an epoch.")
    stated, contents, checksums = _read_files(folder)
    bases = stated["model"]["bases"]
    recipe = recipe_in(stated, bases, folder / DESCRIPTION, parse_recipe)
    for base in bases.values():
        base["source"] = _locate(base["source"], folder)
    sources = {
        key: find_base(each, folder) for key, each in recipe.model.bases.items() if isinstance(each, str)
    }
    recipe = override(recipe, {"model": sources | {key: base["source"] for key, base in bases.items()}})
    variables = _parse_weights(contents[_WEIGHTS], folder / _WEIGHTS)
    return SavedModel(
        folder,
        recipe,
        stated["model"],
        stated["seen"],
        variables,
        checksums[_WEIGHTS],
        contents.get(TOKENIZER),
        has_checksums=stated["format_version"] > 1,
    )


def recipe_in(stated: Mapping[str, Any], bases: Collection[str], file: object, parse: ParseRecipe) -> Recipe:
    """From the checked description of a model or an export, which has records of these `bases`."""
    try:
        recipe = parse(stated["recipe"])
    except UserError as error:
        raise UserError(f"The recipe in {file} does not load. {error}") from error
    if strange := set(bases) - recipe.model.bases.keys():
        raise UserError(f"{file} is damaged: its model has no base {min(strange)}. Copy it again.")
    return recipe if stated["format_version"] > 1 else with_bit_depth_rule(recipe)


def _locate(source: str, folder: epath.Path) -> str:
    return (
        str(folder / source.removeprefix(INSIDE)) if source.startswith(INSIDE) else find_base(source, folder)
    )


def _announce(folder: epath.Path, checksums: Mapping[str, str]) -> None:
    """Let the description that is there vouch for the new files too, since they arrive before their own."""
    with contextlib.suppress(FileNotFoundError, UserError):  # Then nothing loads now either.
        old = _read_description(folder)
        if old["format_version"] > 1 and old["checksums"] != checksums:
            incoming = sorted({*old.get(_INCOMING, ()), *checksums.values()})
            write_json(folder / DESCRIPTION, with_checksums(old | {_INCOMING: incoming}, old["checksums"]))


def _read_description(folder: epath.Path) -> dict[str, Any]:
    stated = read_versioned_json(file := folder / DESCRIPTION, FORMAT_VERSION)
    try:
        check_description(stated, _Description, file, _REMEDY)
        check_network(stated["recipe"]["model"]["family"], stated["model"], file, _REMEDY)
    except ConversionError as error:
        raise UserError(str(error)) from error
    return stated


def _read_files(folder: epath.Path) -> tuple[dict[str, Any], dict[str, bytes], dict[str, str]]:
    """The description, and by name the other files' contents and checksums."""
    stated = _read_description(folder)
    while True:
        expected = stated["checksums"] if stated["format_version"] > 1 else {}
        names = expected or [name for name in [TOKENIZER] if (folder / name).is_file()]
        contents = {name: _read(folder / name) for name in {_WEIGHTS, *names}}
        found = {name: _sha256(content) for name, content in contents.items()}
        wrong = [name for name in expected if found[name] not in (expected[name], *stated.get(_INCOMING, ()))]
        if not wrong:
            return stated, contents, found
        earlier, stated = stated, _read_description(folder)
        if stated == earlier:  # Otherwise training has just replaced the model.
            raise UserError(
                f"{folder / wrong[0]} is damaged, was edited or is another model's: its checksum differs "
                f"from that in {DESCRIPTION}. {_REMEDY}"
            )


def _read(file: epath.Path) -> bytes:
    if not file.is_file():
        raise UserError(f"{file} is missing. {_REMEDY}")
    return file.read_bytes()


def _parse_weights(content: bytes, file: epath.Path) -> Tree:
    try:
        tensors = safetensors.numpy.load(content)
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is truncated or damaged ({error}). {_REMEDY}") from error
    if path := first_not_finite(tensors):
        raise UserError(f"{path} in {file} is not finite. {_REMEDY} If it was saved so, train again.")
    return {"params": {}} | unflatten_dict(tensors, sep="/")


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
