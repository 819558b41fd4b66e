"""A user's own loss, augmentation, optimiser and model: registered or passed in, and known by their code."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

from medseg_jax.config.recipes import Flat
from medseg_jax.config.registry import Registry
from medseg_jax.config.settings import AugmentSettings, LossSettings, Recipe
from medseg_jax.data.augmentation import Augmentation
from medseg_jax.errors import UserError
from medseg_jax.models.registry import own_code
from medseg_jax.storage.code import code_fingerprint
from medseg_jax.training.objective import Loss, built_in_terms
from medseg_jax.training.optimizer import BUILT_IN_OPTIMIZERS, Optimizer, is_ready

# What a recipe calls a part that was passed to `train`.
PASSED = "passed"
LOSSES: Registry[Loss] = Registry("loss", {}, [*LossSettings.model_fields, PASSED])
AUGMENTATIONS: Registry[Augmentation] = Registry("augmentation", {}, [*AugmentSettings.model_fields, PASSED])
OPTIMIZERS: Registry[Optimizer] = Registry("optimizer", BUILT_IN_OPTIMIZERS, [PASSED])


def register_loss(name: str) -> Callable[[Loss], Loss]:
    """A decorator for a function of logits and masks. The key `loss.NAME` is then its weight.

    Example:
        @medseg_jax.register_loss("area")
        def area(logits, masks):
            return jnp.abs(jax.nn.sigmoid(logits).mean() - masks.mean())

        medseg_jax.train("unet", "scans", "runs/area", {"loss.area": 0.5})
    """
    return LOSSES.registrar(name)


def register_augmentation(name: str) -> Callable[[Augmentation], Augmentation]:
    """A decorator for a function of a key and a `Batch`. The key `augment.NAME` is then its probability.

    Example:
        @medseg_jax.register_augmentation("invert")
        def invert(key, batch):
            return batch.replace(image=255 - batch.image)

        medseg_jax.train("unet", "scans", "runs/invert", {"augment.invert": 0.2})
    """
    return AUGMENTATIONS.registrar(name)


def register_optimizer(name: str) -> Callable[[Optimizer], Optimizer]:
    """A decorator for a function of the schedule and the weight decay, which `train.optimizer` can name.

    Example:
        @medseg_jax.register_optimizer("lion")
        def lion(schedule, weight_decay):
            return optax.lion(schedule, weight_decay=weight_decay)

        medseg_jax.train("unet", "scans", "runs/lion", {"train.optimizer": "lion"})
    """
    return OPTIMIZERS.registrar(name)


def settings_for_passed(passed: Mapping[str, Any]) -> Flat:
    """What the recipe says of the parts given to `train`. A loss takes the place of the usual terms."""
    keys: dict[str, Flat] = {
        "loss": {"loss.dice": 0, "loss.cross_entropy": 0, f"loss.{PASSED}": 1},
        "augmentation": {f"augment.{PASSED}": 1},
        "optimizer": {"train.optimizer": PASSED},
    }
    for kind, part in passed.items():
        if not callable(part) and not is_ready(part):
            raise UserError(
                f"The {kind} must be a function, not {part!r}. A built-in one is chosen in the overrides."
            )
    return {key: value for kind in passed for key, value in keys[kind].items()}


@dataclasses.dataclass(frozen=True)
class Parts:
    """Those that a recipe uses. `losses` and `augmentations` are the user's alone."""

    losses: Mapping[str, Loss]
    augmentations: Mapping[str, Augmentation]
    optimizer: Optimizer
    is_own_optimizer: bool
    # The hash of each of the user's parts, by a description of it.
    code: Mapping[str, str]

    @classmethod
    def of(cls, recipe: Recipe, passed: Mapping[str, Any] | None = None) -> Self:
        own: dict[str, Any] = {}

        def find(kind: str, registry: Registry[Any], name: str) -> Any:
            if name == PASSED and kind not in (passed or {}):
                raise UserError(f"This recipe's {kind} was passed to medseg_jax.train. Pass it again.")
            part = (passed or {})[kind] if name == PASSED else registry[name]
            if name == PASSED or registry.is_users(name):
                own[kind if name == PASSED else f"{kind} {name}"] = part
            return part

        def find_all(kind: str, registry: Registry[Any], weights: Mapping[str, float]) -> dict[str, Any]:
            for name in weights.keys() - {PASSED}:
                registry.require(name)  # A mistyped key is refused even where its value is 0.
            return {name: find(kind, registry, name) for name, weight in weights.items() if weight}

        losses = find_all("loss", LOSSES, recipe.loss.further)
        if not losses and not any(getattr(recipe.loss, name) for name in built_in_terms(recipe)):
            raise UserError("Every term of the loss has the weight 0. Raise one, as with `loss.dice=1`.")
        augmentations = find_all("augmentation", AUGMENTATIONS, recipe.augment.further)
        optimizer = find("optimizer", OPTIMIZERS, recipe.train.optimizer)
        code = {f"code for the {what}": code_fingerprint(part) for what, part in own.items()} | own_code(
            recipe
        )
        return cls(losses, augmentations, optimizer, recipe.train.optimizer not in BUILT_IN_OPTIMIZERS, code)
