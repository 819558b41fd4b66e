"""A registered model that compiles at once, for tests of all that is the same for every model."""

import zlib

import flax.linen as nn
import numpy as np

import medseg_jax

SETTINGS = {"train.epochs": 3, "train.batch_size": 8, "train.learning_rate": 0.05}


class TinyNet(nn.Module):
    width: int

    @nn.compact
    def __call__(self, image, text, text_mask, train):
        x = nn.BatchNorm(not train, momentum=0.5)(nn.Dense(self.width, use_bias=False, name="stem")(image))
        return nn.Dense(1, name="head")(nn.relu(x)) + image[..., :1] + text[:, None]


@medseg_jax.register_model("tiny")
class Tiny(medseg_jax.Model):
    """It finds bright pixels. Each prompt shifts its threshold by an amount of its own."""

    class Settings(medseg_jax.ModelSettings):
        image_size: int = 64
        width: int = 4
        fusion: bool = True

    def make_module(self):
        return TinyNet(self.settings.width)

    def encode_text(self, prompts):
        shifts = np.float32([self.settings.fusion * zlib.crc32(p.encode()) / 2**33 for p in prompts])
        return shifts[:, None, None], np.ones((len(prompts), 1), bool)
