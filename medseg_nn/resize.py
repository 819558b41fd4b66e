"""Resampling as PyTorch does it: corners not aligned, edges repeated, and no antialiasing unless asked."""

import jax
import jax.numpy as jnp
import numpy as np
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


def _cubic_weights(source: int, target: int) -> Float[np.ndarray, "target source"]:
    """Keys' cubic kernel with PyTorch's slope of −0.75, over the four nearest pixels."""
    positions = (np.arange(target)[:, None] + 0.5) * source / target - 0.5
    taps = np.floor(positions).astype(int) + np.arange(-1, 3)
    d, slope = np.abs(positions - taps), -0.75
    kernel = np.where(d <= 1, (slope + 2) * d**3 - (slope + 3) * d**2 + 1, slope * (d - 1) * (d - 2) ** 2)
    weights = np.zeros((target, source), np.float32)
    np.add.at(weights, (np.arange(target)[:, None], taps.clip(0, source - 1)), kernel)
    return weights


def resize_bicubic(
    x: Float[Array, "h w c"], size: tuple[int, int], antialias: bool = False
) -> Float[Array, "rows columns c"]:
    if antialias:  # PyTorch then takes Pillow's kernel, whose slope is −0.5, and that is JAX's too.
        return jax.image.resize(x, (*size, x.shape[-1]), "cubic", precision=jax.lax.Precision.HIGHEST)
    rows, columns = _cubic_weights(x.shape[0], size[0]), _cubic_weights(x.shape[1], size[1])
    return jnp.einsum("hwe,rh,cw->rce", x, rows, columns, precision=jax.lax.Precision.HIGHEST)
