"""Training in bfloat16 through the kernels, against plain float32 from the same weights and batches.

The models are the tiny ones, which compile in a fraction of the time.
"""

import sys

import jax
import numpy as np

from benchmarks import models
from benchmarks.batches import phantom_batches
from benchmarks.race import MESH
from benchmarks.rehearsal import tiny_recipe
from medseg_jax.models.registry import this_machine
from medseg_jax.runtime.kernels import choice
from medseg_jax.training.optimizer import make_optimizer
from medseg_jax.training.trainer import Trainer
from tests.support import randomised

# Only the start of a run. Later, float32 itself drifts by 5% from weights that differ by a rounding.
_STEPS, _SCHEDULED_STEPS, _STRETCHES, _BATCH_SIZE = 30, 60, 3, 4
# Of the mean losses over stretches of steps: the last against the first, and bfloat16's against float32's.
_MOST_LEFT, _MOST_APART = 0.8, 0.03


def compare(options, family):
    half, full = (_mean_losses(family, precision) for precision in ("bfloat16", "float32"))
    left, apart = half[-1] / half[0], np.abs(half / full - 1).max()
    print(f"In bfloat16 the loss falls by {1 - left:.0%}, and stays within {apart:.1%} of float32's.")
    if not (left < _MOST_LEFT and apart < _MOST_APART):
        sys.exit(f"It should fall by {1 - _MOST_LEFT:.0%}, and stay within {_MOST_APART:.0%}.")


def _mean_losses(family, precision):
    recipe = tiny_recipe(family, {"model.precision": precision, "train.batch_size": _BATCH_SIZE})
    model = models.with_weights(
        recipe, this_machine(recipe)._replace(choose_backends=_first_kernel), randomised
    )
    trainer = Trainer(model, make_optimizer(recipe.train, _SCHEDULED_STEPS, _SCHEDULED_STEPS), 0, MESH)
    losses = [float(trainer.step(batch)["loss"]) for batch in phantom_batches(model, _BATCH_SIZE, _STEPS)]
    means = np.reshape(losses, (_STRETCHES, -1)).mean(1)
    print(f"{precision:<9}{model.module.backend:<9}", *(f"{mean:.4f}" for mean in means), flush=True)
    return means


def _first_kernel(_, dtype):
    """Without a trial, which at these sizes the plain form might win."""
    return next(iter(choice.backends_on(jax.local_devices()[0], dtype)), "portable")
