"""A baseline without text or pretrained weights, and the least that a model needs."""

from typing import Annotated

from pydantic import Field

from medseg_jax.config.roles import Role
from medseg_jax.config.settings import Fraction, ModelSettings
from medseg_jax.models.model import Model
from medseg_nn.unet import UNet


class UNetSettings(ModelSettings):
    image_size: Annotated[int, Field(ge=8, le=2048)] = 256
    width: Annotated[int, Field(ge=1, le=256)] = 16
    depth: Annotated[int, Field(ge=1, le=7)] = 4
    dropout: Annotated[Fraction, Role.TRAINING] = 0.0


class UNetModel(Model):
    Settings = UNetSettings

    def make_module(self) -> UNet:
        return UNet(self.settings.width, self.settings.depth, self.settings.dropout, self.dtype)
