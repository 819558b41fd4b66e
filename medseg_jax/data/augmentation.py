"""Augmentation on the device. Each is a pure function of a key and a whole batch, with a draw per image."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Bool, Float, Shaped

from medseg_jax.config.settings import AugmentSettings
from medseg_jax.data.batch import Batch
from medseg_nn import resize_bilinear

Augmentation = Callable[[jax.Array, Batch], Batch]


def from_settings(settings: AugmentSettings) -> dict[str, Augmentation]:
    """Those that are switched on, by name, in the order that they apply."""
    chosen: dict[str, Augmentation] = {}
    if settings.rotation or settings.scale or settings.translation:
        limits = settings.model_dump(include={"rotation", "scale", "translation"})
        chosen["affine"] = sometimes(settings.affine_probability, functools.partial(affine, **limits))
    for name, axis in (("flip_horizontal", 1), ("flip_vertical", 0)):
        if probability := getattr(settings, name):
            chosen[name] = sometimes(probability, functools.partial(flip, axis=axis))
    if any((limits := settings.model_dump(include={"brightness", "contrast", "gamma", "noise"})).values()):
        chosen["intensity"] = sometimes(
            settings.intensity_probability, functools.partial(intensity, **limits)
        )
    return chosen


def sometimes(probability: float, augmentation: Augmentation) -> Augmentation:
    """Each image is changed with this probability. The rest keep their values exactly."""

    def apply(key: jax.Array, batch: Batch) -> Batch:
        choosing, changing = jax.random.split(key)
        chosen = jax.random.bernoulli(choosing, probability, (len(batch.mask),))
        return jax.tree.map(
            jax.vmap(jnp.where), jax.tree.map(lambda _: chosen, batch), augmentation(changing, batch), batch
        )

    return augmentation if probability == 1 else apply


def zoom(key: jax.Array, batch: Batch, probability: float, limits: tuple[float, float]) -> Batch:
    """About the centre, repeating the edges."""

    def magnify(x: Float[Array, "h w *c"], factor: Float[Array, ""]) -> Float[Array, "h w *c"]:
        planes = jnp.moveaxis(x.astype(jnp.float32), (0, 1), (-2, -1))
        return jnp.moveaxis(resize_bilinear(planes, (x.shape[0], x.shape[1]), factor), (-2, -1), (0, 1))

    chance, position = jax.random.uniform(key, (2, len(batch.mask)))
    return _move(
        batch, magnify, jnp.where(chance < probability, limits[0] + position * (limits[1] - limits[0]), 1.0)
    )


def flips_and_turns(key: jax.Array, batch: Batch) -> Batch:
    """One of the square's eight symmetries."""

    def turn(x: Shaped[Array, "s s *c"], choices: Bool[Array, "3"]) -> Shaped[Array, "s s *c"]:
        x = jnp.where(choices[0], x[::-1], x)
        x = jnp.where(choices[1], x[:, ::-1], x)
        return jnp.where(choices[2], x.swapaxes(0, 1), x)

    return _move(batch, turn, jax.random.bernoulli(key, shape=(len(batch.mask), 3)))


def flip(key: jax.Array, batch: Batch, axis: int) -> Batch:
    return _move(batch, lambda x, _: jnp.flip(x, axis), None)


def affine(key: jax.Array, batch: Batch, rotation: float, scale: float, translation: float) -> Batch:
    """By up to so many degrees, and these fractions of the image's side. What moves into view is zero."""

    def warp(x: Shaped[Array, "h w *c"], draws: Float[Array, "4"]) -> Float[Array, "h w *c"]:
        angle, size = jnp.deg2rad(rotation * draws[0]), jnp.array(x.shape[:2])[:, None, None]
        # Each pixel's centre, in sides from the middle, and then where it comes from.
        down, right = (jnp.indices(x.shape[:2]) + 0.5) / size - 0.5 - translation * draws[2:, None, None]
        cosine, sine = jnp.cos(angle), jnp.sin(angle)
        source = jnp.stack([cosine * down + sine * right, cosine * right - sine * down]) / (
            1 + scale * draws[1]
        )
        sample = functools.partial(map_coordinates, coordinates=list((source + 0.5) * size - 0.5), order=1)
        planes = x.astype(jnp.float32).reshape(*x.shape[:2], -1)
        return jax.vmap(sample, 2, 2)(planes).reshape(x.shape)

    return _move(batch, warp, jax.random.uniform(key, (len(batch.mask), 4), minval=-1))


def intensity(
    key: jax.Array, batch: Batch, brightness: float, contrast: float, gamma: float, noise: float
) -> Batch:
    """Contrast and gamma are 1 ± their limit. Brightness and noise are fractions of the full scale."""
    drawing, sampling = jax.random.split(key)
    draws = jax.random.uniform(drawing, (4, len(batch.image), 1, 1, 1), minval=-1)
    x = batch.image / 255
    if gamma:
        x = x.clip(0) ** (1 + gamma * draws[0])
    x += contrast * draws[1] * (x - x.mean((1, 2, 3), keepdims=True)) + brightness * draws[2]
    if noise:  # The same in all channels, so that a grey scan stays grey.
        x += noise * draws[3] * jax.random.normal(sampling, (*x.shape[:3], 1))
    return batch.replace(image=255 * x.clip(0, 1))


def _move(batch: Batch, transform: Callable[..., Array], draws: Array | None) -> Batch:
    """One geometric `transform` of each image, its mask and its maps."""
    image, mask, maps = jax.tree.map(
        lambda x: jax.vmap(transform)(x, draws), (batch.image, batch.mask, batch.maps)
    )
    return batch.replace(image=image, mask=(mask > 0.5).astype(batch.mask.dtype), maps=maps)
