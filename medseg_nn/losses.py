"""Segmentation losses of logits and masks, in float32. Each is averaged over the batch's images."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Shaped

_SMOOTHING = 1e-5


def dice_loss(
    logits: Float[Array, "b h w"], masks: Shaped[Array, "b h w"], *, squared: bool = False
) -> Float[Array, ""]:
    """One minus the soft Dice. With `squared`, the terms of its denominator are squared, as in V-Net."""
    probabilities, truth = jax.nn.sigmoid(logits.astype(jnp.float32)), masks.astype(jnp.float32)
    overlap = (probabilities * truth).sum((-2, -1))
    total = (probabilities**2 + truth**2 if squared else probabilities + truth).sum((-2, -1))
    return (1 - (2 * overlap + _SMOOTHING) / (total + _SMOOTHING)).mean()


def cross_entropy_loss(logits: Float[Array, "b h w"], masks: Shaped[Array, "b h w"]) -> Float[Array, ""]:
    return optax.sigmoid_binary_cross_entropy(logits.astype(jnp.float32), masks.astype(jnp.float32)).mean()


def focal_loss(
    logits: Float[Array, "b h w"], masks: Shaped[Array, "b h w"], *, gamma: float = 2.0
) -> Float[Array, ""]:
    """Cross-entropy, with each pixel weighted by its error to the power `gamma`."""
    logits, truth = logits.astype(jnp.float32), masks.astype(jnp.float32)
    # Through the logarithm, which keeps the gradient finite where the error is zero and gamma is below 1.
    weights = jnp.exp(gamma * jax.nn.log_sigmoid(logits * (1 - 2 * truth)))
    return (weights * optax.sigmoid_binary_cross_entropy(logits, truth)).mean()


def tversky_loss(
    logits: Float[Array, "b h w"], masks: Shaped[Array, "b h w"], *, alpha: float = 0.3, beta: float = 0.7
) -> Float[Array, ""]:
    """Dice's generalisation, in which `alpha` weighs false positives and `beta` false negatives."""
    probabilities, truth = jax.nn.sigmoid(logits.astype(jnp.float32)), masks.astype(jnp.float32)
    overlap = (probabilities * truth).sum((-2, -1)) + _SMOOTHING
    errors = (alpha * probabilities * (1 - truth) + beta * (1 - probabilities) * truth).sum((-2, -1))
    return (1 - overlap / (overlap + errors)).mean()


def dice_bce_loss(
    logits: Float[Array, "b h w"], masks: Shaped[Array, "b h w"], *, squared: bool = False
) -> Float[Array, ""]:
    """Both papers' loss: `dice_loss` plus `cross_entropy_loss`."""
    return dice_loss(logits, masks, squared=squared) + cross_entropy_loss(logits, masks)
