"""Optimisers and their schedules."""

import inspect
from collections.abc import Callable
from typing import TypeAlias, TypeGuard

import optax

from medseg_jax.config.settings import TrainSettings
from medseg_jax.errors import UserError
from medseg_jax.training.packing import optimizer_groups

# A function of the schedule and, if it has that parameter, `weight_decay`. Or an optimiser that is ready.
Optimizer: TypeAlias = Callable[..., optax.GradientTransformation] | optax.GradientTransformation


def _sgd(schedule: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(schedule, 0.9, nesterov=True))


# They treat every value alike, so they can work on packed parameters.
BUILT_IN_OPTIMIZERS: dict[str, Optimizer] = {"adamw": optax.adamw, "sgd": _sgd}


def is_ready(optimizer: object) -> TypeGuard[optax.GradientTransformation]:
    return hasattr(optimizer, "init") and hasattr(optimizer, "update")


def make_schedule(settings: TrainSettings, peak: float, steps: int, epoch_steps: int) -> optax.Schedule:
    """A linear rise to `peak`, then either a cosine to the final rate or a halving every few epochs."""
    warmup = int(settings.warmup_fraction * steps)
    if settings.halve_every_epochs:
        decay = optax.exponential_decay(peak, settings.halve_every_epochs * epoch_steps, 0.5, staircase=True)
    else:
        decay = optax.cosine_decay_schedule(peak, steps - warmup, min(settings.final_learning_rate / peak, 1))
    if not warmup:
        return decay
    return optax.join_schedules([optax.linear_schedule(peak / (warmup + 1), peak, warmup), decay], [warmup])


def make_optimizer(
    settings: TrainSettings, steps: int, epoch_steps: int, kind: Optimizer = optax.adamw
) -> optax.GradientTransformation:
    def at_rate(peak: float) -> optax.GradientTransformation:
        if is_ready(kind):
            return optax.GradientTransformation(kind.init, kind.update)
        schedule, signature = make_schedule(settings, peak, steps, epoch_steps), inspect.signature(kind)
        if not signature.parameters:
            raise UserError("A function that makes an optimiser must take the schedule, as optax.lion does.")
        # By name, so that Optax's own functions fit. One that the user has bound stays.
        takes_decay = "weight_decay" in signature.parameters.keys() - getattr(kind, "keywords", {}).keys()
        return kind(schedule, **({"weight_decay": settings.weight_decay} if takes_decay else {}))

    optimizer = at_rate(settings.learning_rate)
    if settings.adapter_learning_rate is not None:
        groups = {"adapters": at_rate(settings.adapter_learning_rate), "rest": optimizer}
        optimizer = optax.partition(groups, optimizer_groups)
    if settings.clip_gradient_norm is None:
        return optimizer
    return optax.chain(optax.clip_by_global_norm(settings.clip_gradient_norm), optimizer)
