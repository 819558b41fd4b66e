"""Bilinear resampling as PyTorch does it: corners not aligned, edges repeated, no antialiasing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def _weights(source: int, target: int, zoom: Float[Array, ""] | float = 1.0) -> Float[Array, "target source"]:
    """How much of each source pixel goes into each target pixel, magnified about the centre."""
    offsets = jnp.arange(target) + 0.5 - target / 2
    positions = jnp.clip(offsets * (source / target) / zoom + (source - 1) / 2, 0, source - 1)
    return jnp.maximum(0, 1 - jnp.abs(positions[:, None] - jnp.arange(source)))


def resize_bilinear(
    x: Float[Array, "*batch h w"], size: tuple[int, int], zoom: Float[Array, ""] | float = 1.0
) -> Float[Array, "*batch rows columns"]:
    """Resample the last two axes to `size`. A `zoom` above 1 crops about the centre."""
    rows, columns = _weights(x.shape[-2], size[0], zoom), _weights(x.shape[-1], size[1], zoom)
    # Products run fast on every device, and so do their gradients, which a gather's do not.
    return jnp.einsum("...hw,rh,cw->...rc", x, rows, columns, precision=jax.lax.Precision.HIGHEST)


def resize_channels_last(
    x: Float[Array, "*batch h w c"], size: tuple[int, int]
) -> Float[Array, "*batch rows columns c"]:
    return jnp.moveaxis(resize_bilinear(jnp.moveaxis(x, -1, -3), size), -3, -1).astype(x.dtype)
