"""What a step minimises: the recipe's augmentations, and then its terms of the loss."""

import functools
import operator
import zlib
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from medseg_jax.config.settings import Recipe
from medseg_jax.data import augmentation
from medseg_jax.data.augmentation import Augmentation
from medseg_jax.data.batch import IGNORED, Batch
from medseg_jax.errors import UserError
from medseg_jax.models.model import Model
from medseg_jax.models.registry import MODELS
from medseg_nn import losses

Loss = Callable[[Float[Array, "b h w"], Float[Array, "b h w"]], Float[Array, ""]]
_SURE = 30.0


def stream_key(key: jax.Array, name: str) -> jax.Array:
    """A key of its own for each use, so that switching one on changes no other's draws."""
    return jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode())))


def built_in_terms(recipe: Recipe) -> dict[str, Loss]:
    settings = recipe.loss
    squared = (
        MODELS[recipe.model.family].SQUARED_DICE if settings.squared_dice is None else settings.squared_dice
    )
    return {
        "dice": functools.partial(losses.dice_loss, squared=squared),
        "cross_entropy": losses.cross_entropy_loss,
        "focal": functools.partial(losses.focal_loss, gamma=settings.focal_gamma),
        "tversky": functools.partial(
            losses.tversky_loss, alpha=settings.tversky_alpha, beta=settings.tversky_beta
        ),
    }


def weighted_loss(recipe: Recipe, own: Mapping[str, Loss], logits: Array, masks: Array) -> Float[Array, ""]:
    """A term that gives a value for each image or pixel is averaged."""
    weights, masks = recipe.loss.model_dump(), masks.astype(jnp.float32)
    if recipe.data.ignores_pixels:  # As sure background, they add nothing to any term or its gradient.
        logits, masks = jnp.where(masks == IGNORED, -_SURE, logits), jnp.where(masks == IGNORED, 0, masks)
    terms = {name: term for name, term in (built_in_terms(recipe) | dict(own)).items() if weights[name]}
    values = [
        weights[name] * jnp.mean(term(logits, masks)).astype(jnp.float32) for name, term in terms.items()
    ]
    return functools.reduce(operator.add, values) if values else jnp.zeros(())


def loss_probe(recipe: Recipe) -> float:
    """The built-in terms on fixed inputs. An edit to them changes it, whereas a new release does not."""
    logits, masks = (
        3 * np.sin(np.arange(128, dtype=np.float32)).reshape(2, 8, 8),
        np.indices((2, 8, 8)).sum(0) % 5 < 2,
    )
    return float(jax.jit(functools.partial(weighted_loss, recipe, {}))(logits, masks))


def augment(model: Model, own: Mapping[str, Augmentation], key: jax.Array, batch: Batch) -> Batch:
    """Ignored pixels move with the image, as a map."""
    if not model.recipe.data.ignores_pixels:
        return _augment(model, own, key, batch)
    ignored = batch.mask == IGNORED
    maps = {**batch.maps, "ignored": ignored.astype(jnp.float32)}
    batch = _augment(model, own, key, batch.replace(mask=jnp.where(ignored, 0, batch.mask), maps=maps))
    maps = dict(batch.maps)
    return batch.replace(mask=jnp.where(maps.pop("ignored") > 0.5, IGNORED, batch.mask), maps=maps)


def _augment(model: Model, own: Mapping[str, Augmentation], key: jax.Array, batch: Batch) -> Batch:
    """The model's own augmentation, then the built-in ones, then the user's."""
    settings = model.recipe.augment
    if model.augmentation:
        batch = model.augmentation(key, batch)
    for name, change in augmentation.from_settings(settings).items():
        batch = change(stream_key(key, name), batch)
    for name, change in own.items():
        # In float32, because integers would wrap around.
        batch = batch.replace(image=batch.image.astype(jnp.float32), mask=batch.mask.astype(jnp.float32))
        checked = functools.partial(_keeping_shapes, name, change)
        batch = augmentation.sometimes(settings.further[name], checked)(stream_key(key, name), batch)
    return batch


def _keeping_shapes(name: str, change: Augmentation, key: jax.Array, batch: Batch) -> Batch:
    changed = change(key, batch)
    if not isinstance(changed, Batch) or jax.tree.map(jnp.shape, changed) != jax.tree.map(jnp.shape, batch):
        raise UserError(
            f"The augmentation {name} must return a batch of the same shapes, as batch.replace does."
        )
    return changed
