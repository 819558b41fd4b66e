"""`medseg info`."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any

from medseg_jax.cache import cache_root
from medseg_jax.devices import describe_devices
from medseg_jax.models.registry import measure_model
from medseg_jax.recipes import built_in_recipes, load_recipe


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


def describe_recipe(source: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    recipe = load_recipe(source, overrides)
    return {"recipe": source, **measure_model(recipe), "settings": recipe.model_dump(mode="json")}
