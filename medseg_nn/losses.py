"""Segmentation losses, in float32."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Shaped

_SMOOTHING = 1e-5


def dice_bce_loss(
    logits: Float[Array, "b h w"], masks: Shaped[Array, "b h w"], *, squared: bool = False
) -> Float[Array, ""]:
    """Each image's soft Dice loss plus its binary cross-entropy, averaged over the batch.

    With `squared`, the terms of Dice's denominator are squared, as in V-Net.
    """
    logits, truth = logits.astype(jnp.float32), masks.astype(jnp.float32)
    probabilities = jax.nn.sigmoid(logits)
    overlap = (probabilities * truth).sum((-2, -1))
    total = (probabilities**2 + truth**2 if squared else probabilities + truth).sum((-2, -1))
    dice = (2 * overlap + _SMOOTHING) / (total + _SMOOTHING)
    return (1 - dice).mean() + optax.sigmoid_binary_cross_entropy(logits, truth).mean()
