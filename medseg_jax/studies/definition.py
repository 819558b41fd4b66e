"""What a study's YAML file may hold."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from medseg_jax.config.recipes import flatten
from medseg_jax.config.settings import Positive, Schema
from medseg_jax.config.yaml_files import built_in_recipes, locate, packaged_yaml, read_yaml
from medseg_jax.errors import UserError, suggest

Percent = Annotated[float, Field(ge=0, le=100)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]


def _listed(value: object) -> object:
    return value.strip("[]").replace(",", " ").split() if isinstance(value, str) else value


class Figures(Schema):
    dice: Percent | None = None
    iou: Percent | None = None


class Published(Schema):
    """A data set as the paper used it: its images by split, and its word for a copy without prompts."""

    train: PositiveInt | None = None
    val: PositiveInt | None = None
    test: PositiveInt | None = None
    text: str | None = None


class Row(Schema):
    """`parameters` (in millions), `gflops` and `paper` are the paper's figures."""

    name: str
    set: Annotated[dict[str, Any], AfterValidator(flatten)] = Field(default_factory=dict)
    share: Annotated[float, Field(gt=0, le=1)] = 1
    adapt: str | None = None
    long_prompts: bool = False
    parameters: Positive | None = None
    gflops: Positive | None = None
    paper: dict[str, Figures] = Field(default_factory=dict)
    source: str | None = None


class Study(Schema):
    title: str
    source: str | None = None
    recipe: str
    protocol: Literal["within", "leave-one-out"] = "within"
    metric: Literal["pooled", "mean"] = "mean"
    seeds: Annotated[tuple[Seed, ...], BeforeValidator(_listed), Field(min_length=1)] = (0, 1, 2)
    costs: tuple[Literal["parameters", "gflops"], ...] = ()
    datasets: dict[str, Published] = Field(default_factory=dict)
    unscored: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    rows: Annotated[tuple[Row, ...], Field(min_length=1)]

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("a seed is repeated, which would understate the spread")
        if len({row.name for row in self.rows}) < len(self.rows):
            raise ValueError("two rows have one name")
        for row in self.rows:
            if unknown := sorted(row.paper.keys() - self.datasets.keys()):
                raise ValueError(f"the row {row.name} has figures for {unknown[0]}; list it under datasets")
            if fixed := sorted(row.set.keys() & {"seed", "init", "data.folders"}):
                raise ValueError(f"the row {row.name} sets {fixed[0]}, which the study chooses itself")
            if row.adapt and self.protocol == "within":
                raise ValueError(f"the row {row.name} has adapt, which needs protocol: leave-one-out")
            if row.share < 1 and self.protocol != "within":
                raise ValueError(f"the row {row.name} has a share, which needs protocol: within")
        return self


def built_in_studies() -> dict[str, str]:
    return packaged_yaml("configs/studies")


def load_study(source: str, changes: dict[str, Any] | None = None) -> Study:
    """A built-in study by name, or a YAML file."""
    try:
        return Study.model_validate(_read(source, ()) | (changes or {}))
    except pydantic.ValidationError as error:
        # A mistyped key is also a missing one, and the first is the more useful to hear of.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        where = first["loc"]
        key = ".".join(str(part + 1 if isinstance(part, int) else part) for part in where)
        if first["type"] == "extra_forbidden":
            parent = {1: Study, 3: Row if where[0] == "rows" else Published}.get(len(where), Figures)
            problem = f"{key} is not a key. {suggest(str(where[-1]), parent.model_fields)}"
        elif first["type"] == "missing":
            problem = f"{key} is missing. Add it."
        elif key:
            problem = f"{key} cannot be {first['input']!r}: {first['msg'].lower()}."
        else:
            problem = f"{first['ctx']['error']}."
        raise UserError(f"In the study {source}, {problem}") from None


def _locate_recipe(name: object, source: str) -> str:
    if str(name) in built_in_recipes():
        return str(name)
    from medseg_jax.models.registry import all_recipes  # Listing the built-in studies does without JAX.

    return locate(name, all_recipes(), source)


def _read(source: str, descendants: tuple[str, ...]) -> dict[str, Any]:
    built_in = built_in_studies()
    content = read_yaml("study", source, built_in, descendants)
    if not isinstance(content, dict):
        raise UserError(f"{source} is not a study. It should hold the keys title, recipe and rows.")

    rows = content["rows"] if isinstance(content.get("rows"), list) else []
    for holder, key in [(content, "recipe"), *((row, "adapt") for row in rows)]:
        if isinstance(holder, dict) and holder.get(key):
            holder[key] = _locate_recipe(holder[key], source)
    if (parent := content.pop("extends", None)) is None:
        return content
    return _read(locate(parent, built_in, source), (*descendants, source)) | content
