"""The only place that turns a family's name into code: for recipes, saved models and new ones."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.typing import DTypeLike

from medseg_jax.config.recipes import Flat, flatten, read_recipe, validate
from medseg_jax.config.registry import Registry
from medseg_jax.config.settings import Folder, Recipe
from medseg_jax.config.yaml_files import built_in_recipes
from medseg_jax.errors import UserError
from medseg_jax.models.cost import cost_summary, count_multiply_adds, count_parameters, variable_outline
from medseg_jax.models.extras import HasFrozenEncoders
from medseg_jax.models.l3seg.encoders import ENCODERS
from medseg_jax.models.l3seg.model import L3SegModel
from medseg_jax.models.model import Machine, Model
from medseg_jax.models.model_folder import read_model_folder, write_saved_model
from medseg_jax.models.saved import SavedModel
from medseg_jax.models.unet.model import UNetModel
from medseg_jax.models.vilmedsam.model import ViLMedSAMModel
from medseg_jax.runtime.console import say
from medseg_jax.runtime.devices import compute_dtype, memory_per_device
from medseg_jax.runtime.kernels.choice import choose_backends
from medseg_jax.storage.code import code_fingerprint
from medseg_jax.storage.files import PathLike
from medseg_nn.masks import Tree

# A built-in name, a registered model's name, a YAML file, or a model's class.
RecipeLike = PathLike | type[Model] | Recipe
M = TypeVar("M", bound=type[Model])
MODELS: Registry[Any] = Registry(
    "model", {"l3seg": L3SegModel, "unet": UNetModel, "vilmedsam": ViLMedSAMModel}, built_in_recipes()
)
_RECIPE_OF_OWN_MODEL = (
    "{{model: {{family: '{}'}}, train: {{epochs: 100, batch_size: 8, learning_rate: 1.0e-3}}}}"
)


def register_model(name: str) -> Callable[[M], M]:
    """A class decorator that makes `name` a model family, and a recipe for it.

    Example:
        @medseg_jax.register_model("mine")
        class Mine(medseg_jax.Model): ...

        medseg_jax.train("mine", "scans", "runs/mine")
    """
    return MODELS.registrar(name)


def all_recipes() -> dict[str, str]:
    """As YAML, by name."""
    own = {name: _RECIPE_OF_OWN_MODEL.format(name) for name in MODELS if MODELS.is_users(name)}
    return built_in_recipes() | own


def load_recipe(source: RecipeLike, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """A class is registered under its own name."""
    if isinstance(source, Recipe):
        return _validate(flatten(source.model_dump()) | flatten(overrides or {}))
    if not isinstance(source, str | os.PathLike) and not (
        isinstance(source, type) and issubclass(source, Model)
    ):
        raise UserError(
            "A recipe is a name, a YAML file or a subclass of medseg_jax.Model, whose make_module can return "
            "your Flax module. Settings go in the overrides."
        )
    if isinstance(source, type):
        source = register_model(source.__name__)(source).__name__
    return _validate(read_recipe(str(source), all_recipes()) | flatten(overrides or {}))


def stored_recipe(content: Mapping[str, Any]) -> Recipe:
    """From the JSON of a run, a model or an export. A folder's keys that its model never read are dropped."""
    flat = flatten(content)
    keys = {*Folder.model_fields, *MODELS[flat["model.family"]].Settings.FOLDER_KEYS}
    folders = [{key: folder[key] for key in keys & folder.keys()} for folder in flat["data.folders"]]
    return _validate(flat | {"data.folders": folders})


def own_code(recipe: Recipe) -> dict[str, str]:
    """The hash of a user's own model or encoder, by a description of it."""
    family = recipe.model.family
    own: dict[str, object] = {"model": MODELS[family]} if MODELS.is_users(family) else {}
    for source in filter(ENCODERS.is_users, recipe.model.bases.values()):
        module, variables, normalisation = ENCODERS[source]  # Its params are hashed as a base's.
        own["encoder"] = module, variables.get("batch_stats"), normalisation
    return {f"code for the {what}": code_fingerprint(part) for what, part in own.items()}


def read_saved_model(location: PathLike) -> SavedModel:
    return read_model_folder(location, stored_recipe)


def save_model(
    folder: epath.Path,
    model: Model,
    recipe: Recipe,
    changed: Tree,
    seen: Mapping[str, Sequence[str]],
    run: epath.Path | None = None,
) -> None:
    """`changed` has the variables that differ from the model's own. A `run` notes where the bases lie."""
    provenance = model.provenance()
    variables = provenance.to_store(model.variables, changed)
    description = provenance.description() | ({"code": code} if (code := own_code(recipe)) else {})
    write_saved_model(folder, recipe, description, variables, provenance.files, seen, run)


def this_machine(recipe: Recipe) -> Machine:
    dtype = compute_dtype(recipe.model.precision)
    return Machine(dtype, jax.device_count(), memory_per_device(), choose_backends)


def plain_machine(dtype: DTypeLike) -> Machine:
    """One device with no kernels and ample memory, for a model that will not run."""
    return Machine(np.dtype(dtype), 1, 2**60, lambda *_: "portable")


def build_model(recipe: Recipe, saved: SavedModel | None = None) -> Model:
    """The recipe's model: freshly initialised, or with the weights of `saved`."""
    model = _without_weights(recipe, this_machine(recipe))
    model.load(saved)
    # Not refused: any edit, or a new Python, would then lock a user out of a trained model.
    if saved and saved.description.get("code", {}) != own_code(recipe):
        say(f"{saved.folder} was trained with other code for its model. Its results may differ.")
    return model


def outline_model(recipe: Recipe, machine: Machine) -> tuple[Model, int]:
    """The model with shapes for `variables`, and the bytes that its frozen encoders take beside them."""
    model = _without_weights(recipe, machine)
    model.variables, beside = (
        model.outline() if isinstance(model, HasFrozenEncoders) else (variable_outline(model), {})
    )
    return model, 4 * count_parameters(beside)


def measure_model(recipe: Recipe) -> dict[str, Any]:
    """Its sizes and cost, without loading any weights."""
    # In bfloat16 the convolutions are direct, which is how they are counted everywhere.
    model = _without_weights(recipe, plain_machine(jnp.bfloat16))
    if isinstance(model, HasFrozenEncoders):
        return model.measure()
    variables = variable_outline(model)
    total = count_multiply_adds(model.apply, variables, model.example_batch(1))
    return cost_summary(model, variables["params"], {"total": total})


def _without_weights(recipe: Recipe, machine: Machine) -> Model:
    return MODELS[recipe.model.family](recipe, machine)


def _validate(flat: Flat) -> Recipe:
    if flat.get("model.family") is None:
        raise UserError(
            f"The recipe needs a model.family. Begin it with `extends:` and {' or '.join(MODELS)}."
        )
    model = MODELS[str(flat["model.family"])]
    if not (isinstance(model, type) and issubclass(model, Model)) or model.__abstractmethods__:
        raise UserError(f"{model!r} must be a subclass of medseg_jax.Model with a method make_module.")
    return validate(flat, model.Settings)
