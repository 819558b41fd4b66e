"""A new model in one file: python own_model.py OUT

The command can train it too: MEDSEG_PLUGINS=own_model.py medseg train dilated --data scans --out OUT
"""

import sys
from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
from discs import draw_discs

import medseg_jax


class DilatedNet(nn.Module):
    width: int
    dropout: float

    @nn.compact
    def __call__(self, x, train):
        for dilation in (1, 2, 4):
            x = nn.gelu(nn.Conv(self.width, (3, 3), kernel_dilation=dilation)(x))
        self.sow("losses", "sparsity", 1e-3 * jnp.abs(x).mean())  # Added to the loss, and logged.
        return nn.Dense(1)(nn.Dropout(self.dropout, deterministic=not train)(x))


@medseg_jax.register_model("dilated")
class Dilated(medseg_jax.Model):
    class Settings(medseg_jax.ModelSettings):
        width: int = 8
        dropout: Annotated[float, medseg_jax.Role.TRAINING] = 0.1

    def make_module(self):
        return DilatedNet(self.settings.width, self.settings.dropout)


if __name__ == "__main__":
    scans = list(draw_discs(64))
    settings = {"model.image_size": 32, "train.epochs": 8, "train.learning_rate": 1e-2}
    medseg_jax.train("dilated", scans, sys.argv[1], settings)
    scores = medseg_jax.evaluate(sys.argv[1], scans)
    print(f"Validation Dice: {scores['dice_mean']:.3f}")
