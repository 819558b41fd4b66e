"""The only place that turns a family's name into code."""

from typing import Any

from medseg_jax.models import l3seg, vilmedsam
from medseg_jax.models.protocol import Model
from medseg_jax.saved_model import SavedModel
from medseg_jax.settings import Recipe

_ADAPTERS = {"l3seg": l3seg, "vilmedsam": vilmedsam}


def build_model(recipe: Recipe, saved: SavedModel | None = None) -> Model:
    """The recipe's model: freshly initialised, or with the weights of `saved`."""
    return _ADAPTERS[recipe.model.family].build(recipe, saved)


def measure_model(recipe: Recipe) -> dict[str, Any]:
    """Its sizes and cost, without loading any weights."""
    return _ADAPTERS[recipe.model.family].measure(recipe)
