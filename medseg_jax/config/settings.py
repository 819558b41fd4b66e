"""The keys that every recipe has, with their types, limits and roles. docs/recipes.md explains them."""

import contextlib
import math
import re
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
)

from medseg_jax.config.roles import Role

NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
ImageSize = Annotated[int, Field(ge=32, le=2048)]
Precision = Literal["auto", "float32", "bfloat16"]
Rule = Literal["robust", "ct", "bit_depth"]
Sharding = Literal["data", "full"]
PromptLevel = Literal["full", "part_a", "word", "p0", "p1", "p2", "p3", "p4", "p5", "p6", "p7", "p8", "p9"]


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class OpenSchema(Schema):
    """It takes further keys, which others check."""

    model_config = ConfigDict(extra="allow")

    @property
    def further(self) -> dict[str, Any]:
        return dict(sorted((self.model_extra or {}).items()))


class ModelSettings(Schema):
    """A recipe's `model` section. A subclass adds a model's own keys, as pydantic fields.

    A trained model fixes such a key, unless its annotation has another `Role`.

    Example:
        class Settings(medseg_jax.ModelSettings):
            width: int = 16
            dropout: Annotated[float, medseg_jax.Role.TRAINING] = 0.1
    """

    # The keys that one data folder may set for itself.
    FOLDER_KEYS: ClassVar[tuple[str, ...]] = ()

    family: str
    image_size: ImageSize = 224
    precision: Annotated[Precision, Role.USE] = "auto"

    @property
    def bases(self) -> dict[str, str]:
        """The source of each pretrained model, by its key."""
        keys = [key for key, field in type(self).model_fields.items() if Role.LOCATION in field.metadata]
        return {key: getattr(self, key) for key in keys}


def _parse_window(value: object) -> object:
    """By hand, since pydantic would report each member of the union's refusal."""
    if isinstance(value, str) and value.lower() in get_args(Rule):
        return value.lower()
    pair: Any = re.split(r"[,;/\s]+", value.strip("[]() ")) if isinstance(value, str) else value
    with contextlib.suppress(TypeError, ValueError):
        centre, width = map(float, pair)
        if math.isfinite(centre) and 0 < width < math.inf:
            return centre, width
    raise ValueError("give a centre and a width above 0, as in 40,400, or else robust or ct")


def _joined(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


# A centre and a width, in the image's own units, as in `40,400`.
Window = Annotated[tuple[float, float] | Rule, BeforeValidator(_parse_window)]
# Values or colours, with commas between them.
Labels = Annotated[str, BeforeValidator(_joined)]


class Folder(OpenSchema):
    """One data set. What it leaves unset comes from the `data` section. Further keys are the model's."""

    path: str
    text: str | None = None
    label: Labels | None = None
    ignore: Labels | None = None
    prompts: PromptLevel | None = None
    window: Window | None = None


class DataSettings(Schema):
    folders: Annotated[tuple[Folder, ...], Role.LOCATION] = ()
    text: Annotated[str | None, Role.USE] = None
    label: Annotated[Labels | None, Role.USE] = None
    ignore: Annotated[Labels | None, Role.USE] = None
    prompts: Annotated[PromptLevel, Role.USE] = "full"
    window: Annotated[Window | None, Role.USE] = None
    validation_fraction: Annotated[Fraction, Role.USE] = 0.1
    shots: Annotated[PositiveInt | None, Role.USE] = None

    @property
    def ignores_pixels(self) -> bool:
        return self.ignore is not None or any(folder.ignore is not None for folder in self.folders)


class LossSettings(OpenSchema):
    """Each term's weight. Further keys are the weights of registered terms."""

    __pydantic_extra__: dict[str, NonNegative] = Field(init=False)

    dice: NonNegative = 1.0
    cross_entropy: NonNegative = 1.0
    focal: NonNegative = 0.0
    tversky: NonNegative = 0.0
    squared_dice: bool | None = None
    focal_gamma: NonNegative = 2.0
    tversky_alpha: NonNegative = 0.3
    tversky_beta: NonNegative = 0.7


class AugmentSettings(OpenSchema):
    """Further keys are the probabilities of registered augmentations."""

    __pydantic_extra__: dict[str, Probability] = Field(init=False)

    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0
    scale: Fraction = 0.0
    translation: Fraction = 0.0
    affine_probability: Probability = 0.5
    flip_horizontal: Probability = 0.0
    flip_vertical: Probability = 0.0
    brightness: Fraction = 0.0
    contrast: Fraction = 0.0
    gamma: Fraction = 0.0
    noise: Fraction = 0.0
    intensity_probability: Probability = 0.5

    @property
    def is_off(self) -> bool:
        return not any(self.model_dump(exclude={"affine_probability", "intensity_probability"}).values())


class TrainSettings(Schema):
    epochs: PositiveInt
    max_steps: PositiveInt | None = None
    monitor: Literal["dice_pooled", "dice_mean"] = "dice_pooled"
    patience: PositiveInt | None = None
    validate_every_epochs: PositiveInt = 1
    batch_size: Annotated[PositiveInt, Field(le=65_536), Role.USE]
    micro_batch_size: Annotated[PositiveInt | None, Role.MICRO_BATCH] = None
    sharding: Annotated[Sharding, Role.MACHINE] = "data"
    optimizer: str = "adamw"
    learning_rate: Positive
    adapter_learning_rate: Positive | None = None
    final_learning_rate: NonNegative = 0.0
    warmup_fraction: Fraction = 0.0
    halve_every_epochs: Annotated[PositiveInt, Field(le=10**6)] | None = None
    weight_decay: NonNegative = 0.01
    clip_gradient_norm: Positive | None = None
    profile_steps: Annotated[PositiveInt | None, Role.MACHINE] = None

    def images_at_once(self, device_count: int) -> int:
        """On each device."""
        return min(-(-self.batch_size // device_count), self.micro_batch_size or self.batch_size)


class CheckpointSettings(Schema):
    every_steps: Annotated[PositiveInt, Role.MACHINE] = 200


class Recipe(Schema):
    seed: Annotated[NonNegativeInt, Field(lt=2**31), Role.USE] = 0
    init: Annotated[str | None, Role.LOCATION] = None
    model: SerializeAsAny[ModelSettings]
    data: DataSettings = DataSettings()
    loss: LossSettings = LossSettings()
    augment: AugmentSettings = AugmentSettings()
    train: TrainSettings
    checkpoint: CheckpointSettings = CheckpointSettings()

    def role_of(self, key: str) -> Role:
        section, _, name = key.rpartition(".")
        field = type(getattr(self, section) if section else self).model_fields.get(name)
        roles = [mark for mark in field.metadata if isinstance(mark, Role)] if field else []
        return roles[0] if roles else Role.ARCHITECTURE if section == "model" else Role.TRAINING
