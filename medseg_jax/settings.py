"""Every key of a recipe, with its type and limits. docs/recipes.md explains them."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
PromptLevel = Literal["full", "part_a", "p0", "p1", "p2", "p3", "p4", "p5", "p6", "p7", "p8", "p9"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class L3SegSettings(Section):
    family: Literal["l3seg"]
    vision: str
    text: str
    projection: Literal["l3", "lora", "frozen", "dense"] = "l3"
    rank: Annotated[int, Field(ge=1, le=1024)] = 8
    fusion: bool = True
    image_size: Annotated[int, Field(ge=32, le=2048)] = 224
    zoom_probability: Annotated[float, Field(ge=0, le=1)] = 0.1
    precision: Literal["auto", "float32", "bfloat16"] = "auto"


class Folder(Section):
    """One data set. What it leaves unset comes from the `data` section."""

    path: str
    text: str | None = None
    label: str | None = None
    prompts: PromptLevel | None = None


class DataSettings(Section):
    folders: tuple[Folder, ...] = ()
    text: str | None = None
    label: str | None = None
    prompts: PromptLevel = "full"
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1


class TrainSettings(Section):
    epochs: PositiveInt
    max_steps: PositiveInt | None = None
    patience: PositiveInt | None = None
    batch_size: PositiveInt
    learning_rate: Annotated[Rate, Field(gt=0)]
    final_learning_rate: Rate = 0.0
    weight_decay: Rate = 0.01


class CheckpointSettings(Section):
    every_steps: PositiveInt = 200


class Recipe(Section):
    seed: Annotated[NonNegativeInt, Field(lt=2**31)] = 0
    init: str | None = None
    model: L3SegSettings
    data: DataSettings = DataSettings()
    train: TrainSettings
    checkpoint: CheckpointSettings = CheckpointSettings()
