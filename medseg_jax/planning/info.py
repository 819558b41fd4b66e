"""`medseg info`."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any

from medseg_jax.config.yaml_files import built_in_recipes
from medseg_jax.models.registry import load_recipe, measure_model
from medseg_jax.planning.cards import card_named
from medseg_jax.runtime.devices import describe_devices
from medseg_jax.storage.cache import cache_root
from medseg_jax.training.parts import Parts


def describe_installation() -> dict[str, Any]:
    # Each recipe opens with a comment that says what it is for.
    recipes = {name: text.partition("\n")[0].removeprefix("# ") for name, text in built_in_recipes().items()}
    return {
        "version": importlib.metadata.version("medseg-jax"),
        "jax": importlib.metadata.version("jax"),
        "devices": describe_devices(),
        "cache": str(cache_root()),
        "recipes": recipes,
    }


def describe_recipe(
    source: str, overrides: Mapping[str, Any], target: str | None = None, devices: int = 1
) -> dict[str, Any]:
    """With a `target`, also the plan of a training step on that many such cards."""
    recipe, plan = load_recipe(source, overrides), {}
    Parts.of(recipe)  # It refuses a mistyped loss, augmentation or optimiser.
    if target is not None:
        from medseg_jax.planning.plan import plan_step  # It imports all of training.

        plan = {"target": plan_step(recipe, card_named(target), devices)}
    return {"recipe": source, **measure_model(recipe), "settings": recipe.model_dump(mode="json"), **plan}
