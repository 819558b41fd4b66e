"""Augmentation on the device."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from medseg_nn import resize_bilinear


def random_zoom(
    key: jax.Array,
    images: Shaped[Array, "b h w c"],
    masks: Shaped[Array, "b h w"],
    probability: float,
    limits: tuple[float, float],
) -> tuple[Float[Array, "b h w c"], Bool[Array, "b h w"]]:
    """Zoom some images, with their masks, about the centre. The rest keep their values exactly."""
    chance, position = jax.random.uniform(key, (2, len(images)))
    zooms = jnp.where(chance < probability, limits[0] + position * (limits[1] - limits[0]), 1.0)
    planes = jnp.concatenate([jnp.moveaxis(images, -1, 1), masks[:, None]], axis=1).astype(jnp.float32)
    zoomed = jax.vmap(lambda x, zoom: resize_bilinear(x, (x.shape[1], x.shape[2]), zoom))(planes, zooms)
    return jnp.moveaxis(zoomed[:, :-1], 1, -1), zoomed[:, -1] > 0.5


def random_flips(key: jax.Array, *arrays: Shaped[Array, "b s s *c"]) -> list[Shaped[Array, "b s s *c"]]:
    """Give each example one of the square's eight flips and quarter turns, the same in all `arrays`."""

    def turn(x: Shaped[Array, "s s *c"], choices: Bool[Array, "3"]) -> Shaped[Array, "s s *c"]:
        x = jnp.where(choices[0], x[::-1], x)
        x = jnp.where(choices[1], x[:, ::-1], x)
        return jnp.where(choices[2], x.swapaxes(0, 1), x)

    choices = jax.random.bernoulli(key, shape=(len(arrays[0]), 3))
    return [jax.vmap(turn)(x, choices) for x in arrays]
