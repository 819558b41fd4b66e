"""Segmenters from saved models and from recipes."""

from collections.abc import Mapping
from typing import Any

from medseg_jax.config.recipes import flatten, override, override_trained, with_model_of
from medseg_jax.config.settings import Recipe
from medseg_jax.data.formats.intensity import UNDECIDED, Window, require_decided
from medseg_jax.data.windows import window_for_new_images
from medseg_jax.inference.predictor import Predictor
from medseg_jax.inference.segmenter import Segmenter
from medseg_jax.models.registry import RecipeLike, build_model, load_recipe, read_saved_model
from medseg_jax.models.saved import SavedModel
from medseg_jax.runtime.console import say
from medseg_jax.runtime.failures import user_errors
from medseg_jax.runtime.process import configure_for_python, tuned_for_work
from medseg_jax.storage.files import PathLike


@user_errors()
@tuned_for_work()
def load(run: PathLike, overrides: Mapping[str, Any] | None = None) -> Segmenter:
    """The best model of a run, or the model in a folder such as `RUN/model-last`.

    Args:
        overrides: Keys of its recipe that training did not fix, such as where an encoder now lies.

    Example:
        segmenter = medseg_jax.load("runs/mine", {"model.vision": "/new/place/of/swin"})
    """
    configure_for_python()
    saved = read_saved_model(run)
    model = build_model(for_use(saved.recipe, overrides or {}), saved)
    return Segmenter(Predictor(model), saved.folder, saved.seen, saved.digest)


@user_errors()
@tuned_for_work()
def create(recipe: RecipeLike, overrides: Mapping[str, Any] | None = None) -> Segmenter:
    """The model that `train` would start from, for a loop of your own.

    Example:
        segmenter = medseg_jax.create("l3seg-tiny", {"model.rank": 4})
        variables = segmenter.variables
    """
    configure_for_python()
    settings, start = with_start(load_recipe(recipe, overrides), overrides or {})
    return Segmenter(Predictor(build_model(settings, start)), seen=start.seen if start else None)


def with_start(recipe: Recipe, overrides: Mapping[str, Any]) -> tuple[Recipe, SavedModel | None]:
    """A model named by `init` brings its architecture, bases and window, except for keys in `overrides`."""
    if not recipe.init:
        return recipe, None
    start = read_saved_model(recipe.init)
    kept = flatten(overrides)
    recipe = with_model_of(recipe, start.recipe, kept)
    if "data.window" not in kept and recipe.data.window is None:
        recipe = override(recipe, {"data.window": _inherited_window(start.recipe, recipe)})
    say(f"Starting from the model in {start.folder}, with its encoders, architecture and window.")
    return recipe, start


def _inherited_window(trained: Recipe, recipe: Recipe) -> Window | None:
    """Of several, the new data decides between rules, but only the user can between given windows."""
    if (window := window_for_new_images(trained)) is not UNDECIDED:
        return window
    were_given = any(isinstance(f.window or trained.data.window, tuple) for f in trained.data.folders)
    if were_given and not (recipe.data.folders and all(folder.window for folder in recipe.data.folders)):
        require_decided(window)
    return None


def for_use(trained: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """A `data.window` in the `overrides` replaces the training folders' own."""
    recipe, keys = override_trained(trained, overrides), flatten(overrides)
    if "data.window" not in keys or "data.folders" in keys:
        return recipe
    return override(
        recipe, {"data.folders": [f.model_dump() | {"window": None} for f in recipe.data.folders]}
    )
