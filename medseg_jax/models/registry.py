"""The only place that turns a family's name into code."""

from typing import Any

import jax

from medseg_jax.devices import compute_dtype, memory_per_device
from medseg_jax.kernels.choice import choose_backends
from medseg_jax.models import l3seg, vilmedsam
from medseg_jax.models.protocol import Batch, Machine, Model
from medseg_jax.saved_model import SavedModel
from medseg_jax.settings import Recipe

_ADAPTERS = {"l3seg": l3seg, "vilmedsam": vilmedsam}


def this_machine(recipe: Recipe) -> Machine:
    dtype = compute_dtype(recipe.model.precision)
    return Machine(dtype, jax.device_count(), memory_per_device(), choose_backends)


def build_model(recipe: Recipe, saved: SavedModel | None = None) -> Model:
    """The recipe's model: freshly initialised, or with the weights of `saved`."""
    return _ADAPTERS[recipe.model.family].build(recipe, saved, this_machine(recipe))


def outline_model(recipe: Recipe, machine: Machine) -> tuple[Model, Batch, int]:
    """The model and a training batch as shapes, and the bytes of its frozen text encoder or CLIP."""
    return _ADAPTERS[recipe.model.family].outline(recipe, machine)


def measure_model(recipe: Recipe) -> dict[str, Any]:
    """Its sizes and cost, without loading any weights."""
    return _ADAPTERS[recipe.model.family].measure(recipe)
