"""Every key of a recipe, with its type and limits. docs/recipes.md explains them."""

import re
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt

NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["auto", "float32", "bfloat16"]
Sharding = Literal["data", "full"]
PromptLevel = Literal["full", "part_a", "word", "p0", "p1", "p2", "p3", "p4", "p5", "p6", "p7", "p8", "p9"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class L3SegSettings(Section):
    # The keys that name pretrained models, and those that may change without changing trained weights.
    BASES: ClassVar[tuple[str, ...]] = ("vision", "text")
    ADJUSTABLE: ClassVar[tuple[str, ...]] = ("precision", "zoom_probability", "remat", "kernels")

    family: Literal["l3seg"]
    vision: str
    text: str
    projection: Literal["l3", "lora", "frozen", "dense"] = "l3"
    rank: Annotated[int, Field(ge=1, le=1024)] = 8
    fusion: bool = True
    image_size: Annotated[int, Field(ge=32, le=2048)] = 224
    zoom_probability: Annotated[float, Field(ge=0, le=1)] = 0.1
    remat: bool = False
    kernels: bool = True
    precision: Precision = "auto"


class ViLMedSAMSettings(Section):
    BASES: ClassVar[tuple[str, ...]] = ("sam", "clip")
    ADJUSTABLE: ClassVar[tuple[str, ...]] = (
        "precision",
        "flips",
        "remat",
        "fused_attention",
        "attribution",
        "beta",
        "sigma",
        "layer",
    )

    family: Literal["vilmedsam"]
    sam: str
    clip: str
    rank: Annotated[int, Field(ge=0, le=1024)] = 4
    prompter: bool = True
    decoder: bool = True
    image_size: Annotated[int, Field(ge=32, le=2048, multiple_of=16)] = 1024
    preprocessing: Literal["sam", "authors"] = "sam"
    attribution: Literal["m2ib", "rollout"] = "m2ib"
    beta: NonNegative | None = None
    sigma: Positive | None = None
    layer: NonNegativeInt | None = None
    flips: bool = True
    remat: bool | Literal["auto"] = "auto"
    fused_attention: bool = True
    precision: Precision = "auto"


MODEL_SETTINGS: dict[str, type[Section]] = {"l3seg": L3SegSettings, "vilmedsam": ViLMedSAMSettings}


def _split_pair(value: object) -> object:
    return re.split(r"[,;/\s]+", value.strip("[]() ")) if isinstance(value, str) else value


# A centre and a width, in the image's own units, as in `40,400`.
Window = Annotated[
    tuple[Annotated[float, Field(allow_inf_nan=False)], Positive], BeforeValidator(_split_pair)
]


class Folder(Section):
    """One data set. What it leaves unset comes from the `data` and `model` sections."""

    path: str
    text: str | None = None
    label: str | None = None
    prompts: PromptLevel | None = None
    window: Window | None = None
    beta: NonNegative | None = None
    sigma: Positive | None = None
    layer: NonNegativeInt | None = None


class DataSettings(Section):
    folders: tuple[
        Annotated[Folder, BeforeValidator(lambda x: {"path": x} if isinstance(x, str) else x)], ...
    ] = ()
    text: str | None = None
    label: str | None = None
    prompts: PromptLevel = "full"
    window: Window | None = None
    validation_fraction: Fraction = 0.1
    shots: PositiveInt | None = None


class TrainSettings(Section):
    epochs: PositiveInt
    max_steps: PositiveInt | None = None
    monitor: Literal["dice_pooled", "dice_mean"] = "dice_pooled"
    patience: PositiveInt | None = None
    validate_every_epochs: PositiveInt = 1
    batch_size: PositiveInt
    micro_batch_size: PositiveInt | None = None
    sharding: Sharding = "data"
    learning_rate: Positive
    adapter_learning_rate: Positive | None = None
    final_learning_rate: NonNegative = 0.0
    warmup_fraction: Fraction = 0.0
    halve_every_epochs: PositiveInt | None = None
    weight_decay: NonNegative = 0.01
    profile_steps: PositiveInt | None = None

    def images_at_once(self, device_count: int) -> int:
        """On each device."""
        return min(-(-self.batch_size // device_count), self.micro_batch_size or self.batch_size)


class CheckpointSettings(Section):
    every_steps: PositiveInt = 200


class Recipe(Section):
    seed: Annotated[NonNegativeInt, Field(lt=2**31)] = 0
    init: str | None = None
    model: Annotated[L3SegSettings | ViLMedSAMSettings, Field(discriminator="family")]
    data: DataSettings = DataSettings()
    train: TrainSettings
    checkpoint: CheckpointSettings = CheckpointSettings()


# They change speed and memory, and never the model.
FIT_TO_MACHINE = (
    "checkpoint.every_steps",
    "model.fused_attention",
    "model.kernels",
    "model.remat",
    "train.profile_steps",
    "train.sharding",
)
