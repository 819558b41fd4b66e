"""Simple-ViLMedSAM's keys."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from medseg_jax.config.roles import Role
from medseg_jax.config.settings import Fraction, ModelSettings, NonNegative, Positive


class ViLMedSAMSettings(ModelSettings):
    FOLDER_KEYS = ("beta", "sigma", "layer")

    sam: Annotated[str, Role.LOCATION]
    clip: Annotated[str, Role.LOCATION]
    rank: Annotated[int, Field(ge=0, le=1024)] = 4
    prompter: bool = True
    decoder: bool = True
    image_size: Annotated[int, Field(ge=32, le=2048, multiple_of=16)] = 1024
    preprocessing: Literal["sam", "authors"] = "sam"
    attribution: Annotated[Literal["m2ib", "rollout"], Role.USE] = "m2ib"
    beta: Annotated[NonNegative | None, Role.USE] = None
    sigma: Annotated[Positive | None, Role.USE] = None
    layer: Annotated[NonNegativeInt | None, Role.USE] = None
    flips: Annotated[bool, Role.TRAINING] = True
    dropout: Annotated[Fraction, Role.TRAINING] = 0.0
    stochastic_depth: Annotated[Fraction, Role.TRAINING] = 0.0
    remat: Annotated[bool | Literal["auto"], Role.MACHINE] = "auto"
    fused_attention: Annotated[bool, Role.MACHINE] = True
