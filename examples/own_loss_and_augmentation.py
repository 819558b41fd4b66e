"""Train with a loss and an augmentation of your own: python own_loss_and_augmentation.py OUT"""

import sys

import jax
import jax.numpy as jnp
from discs import draw_discs

import medseg_jax
from medseg_nn import dice_loss


def boundary_weighted_loss(logits, masks):
    """Dice, plus a squared error that counts five times near the mask's edge."""
    edge = jnp.hypot(*jnp.gradient(masks, axis=(1, 2))) > 0
    return dice_loss(logits, masks) + jnp.mean((1 + 4 * edge) * (jax.nn.sigmoid(logits) - masks) ** 2)


# Registered, it is a key of the recipe, and so can be swept or set from the command.
@medseg_jax.register_augmentation("shadow")
def shadow(key, batch):
    """Darken each image from a random row down."""
    count, height = batch.image.shape[:2]
    is_below = jnp.arange(height) > jax.random.randint(key, (count, 1), 0, height)
    return batch.replace(image=batch.image * jnp.where(is_below, 0.7, 1.0)[:, :, None, None])


settings = {"model.image_size": 32, "model.depth": 2, "train.epochs": 8, "augment.shadow": 0.5}
segmenter = medseg_jax.train("unet", list(draw_discs(64)), sys.argv[1], settings, loss=boundary_weighted_loss)
print(f"Validation Dice: {segmenter.validation['dice_mean']:.3f}")
