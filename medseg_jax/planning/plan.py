"""A recipe's training step, compiled for a card."""

import importlib.util
import os
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from medseg_jax.config.settings import Recipe
from medseg_jax.data.batch import Batch
from medseg_jax.errors import UserError
from medseg_jax.models.model import Machine
from medseg_jax.models.registry import outline_model
from medseg_jax.planning import traffic
from medseg_jax.planning.cards import Card
from medseg_jax.runtime import devices
from medseg_jax.runtime.console import say
from medseg_jax.training.optimizer import make_optimizer
from medseg_jax.training.parts import Parts
from medseg_jax.training.trainer import ShardedStep, accumulation_steps

# JAX reserves this much of a card, and never uses more.
_USUAL_SHARE = "0.75"
_SHARE_SETTINGS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
# Only constants of the schedule depend on them.
_STEPS, _EPOCH_STEPS = 1000, 100
_OUR_KERNELS = "__gpu$xla.gpu.triton"


def outline_step(
    recipe: Recipe, mesh: Mesh | AbstractMesh, machine: Machine
) -> tuple[ShardedStep, Batch, int]:
    """The step and its batch as shapes, and the bytes of the frozen parts that run beside it."""
    accumulation, parts = accumulation_steps(recipe.train, mesh.size), Parts.of(recipe)
    model, beside = outline_model(recipe, machine)
    optimizer = make_optimizer(recipe.train, _STEPS, _EPOCH_STEPS, parts.optimizer)
    step = ShardedStep(model, optimizer, mesh, accumulation, recipe.train.sharding, parts)
    return step, model.example_batch(recipe.train.batch_size), beside


def plan_step(recipe: Recipe, card: Card, count: int = 1) -> dict[str, Any]:
    """What one of `count` devices holds, launches and moves in a step, if our kernels pass their trials."""
    mesh, limit = devices.mesh_of(card.devices(count)), int(card.memory_bytes * _share_of_card())
    dtype = np.dtype("float32" if recipe.model.precision == "float32" else jax.numpy.bfloat16)
    has_kernels = dtype.itemsize == 2 and importlib.util.find_spec("jax.experimental.pallas.triton")
    machine = Machine(dtype, count, limit, lambda cases, _: "triton" if cases and has_kernels else "portable")
    step, batch, beside = outline_step(recipe, mesh, machine)
    say(f"Compiling the step for {count} × {card.name}. That can take a few minutes.")
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # Pallas learns the card from it.
        compiled = step.compile(batch)
    memory: Any = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    held = memory.argument_size_in_bytes + memory.temp_size_in_bytes + results
    kernels = traffic.kernels_of(compiled.as_text() or "")
    return {
        "card": card.name,
        "devices": count,
        "precision": dtype.name,
        "kernels": traffic.launches(kernels),
        "fused_kernels": traffic.launches([each for each in kernels if each.operation == _OUR_KERNELS]),
        "bytes_moved": traffic.bytes_moved(kernels),
        "memory_bytes": held,
        "frozen_encoder_bytes": beside,
        "memory_limit_bytes": limit,
        "fits": held + beside <= limit,
    }


def _share_of_card() -> float:
    name = next((name for name in _SHARE_SETTINGS if os.environ.get(name)), "")
    try:
        return float(os.environ.get(name, _USUAL_SHARE))
    except ValueError:
        raise UserError(f"{name} is {os.environ[name]!r}. Set it to a fraction, such as 0.9.") from None
