"""L³Seg's keys."""

from typing import Annotated, Literal

from pydantic import Field

from medseg_jax.config.roles import Role
from medseg_jax.config.settings import Fraction, ModelSettings, Probability


class L3SegSettings(ModelSettings):
    vision: Annotated[str, Role.LOCATION]
    text: Annotated[str, Role.LOCATION]
    projection: Literal["l3", "lora", "frozen", "dense"] = "l3"
    rank: Annotated[int, Field(ge=1, le=1024)] = 8
    fusion: bool = True
    zoom_probability: Annotated[Probability, Role.TRAINING] = 0.1
    dropout: Annotated[Fraction, Role.TRAINING] = 0.0
    stochastic_depth: Annotated[Fraction, Role.TRAINING] = 0.0
    remat: Annotated[bool, Role.MACHINE] = False
    kernels: Annotated[bool, Role.MACHINE] = True
