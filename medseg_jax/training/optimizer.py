"""AdamW and its schedules."""

import optax

from medseg_jax.settings import TrainSettings
from medseg_jax.training.packing import optimizer_groups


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


def make_optimizer(settings: TrainSettings, steps: int, epoch_steps: int) -> optax.GradientTransformation:
    def adamw(peak: float) -> optax.GradientTransformation:
        return optax.adamw(
            make_schedule(settings, peak, steps, epoch_steps), weight_decay=settings.weight_decay
        )

    if settings.adapter_learning_rate is None:
        return adamw(settings.learning_rate)
    groups = {"adapters": adamw(settings.adapter_learning_rate), "rest": adamw(settings.learning_rate)}
    return optax.partition(groups, optimizer_groups)
