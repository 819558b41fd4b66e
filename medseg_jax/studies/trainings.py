"""One run of a study, checked and named."""

import dataclasses
from collections.abc import Mapping, Sequence

from etils import epath

from medseg_jax.config.recipes import override
from medseg_jax.config.settings import Recipe
from medseg_jax.data.lookup import children
from medseg_jax.data.splits import (
    require_some_left,
    require_targets,
    require_validation_targets,
    split_together,
    with_shots,
)
from medseg_jax.data.store import Example
from medseg_jax.errors import UserError
from medseg_jax.runtime import cluster, devices
from medseg_jax.storage.hashes import fingerprint
from medseg_jax.studies.datasets import Dataset
from medseg_jax.studies.settings import shaping_settings
from medseg_jax.training.parts import Parts
from medseg_jax.training.stored_splits import place_of_example, read_splits
from medseg_jax.training.trainer import accumulation_steps


@dataclasses.dataclass(frozen=True)
class Training:
    """`recipe` has neither its data nor its `start` yet."""

    name: str
    recipe: Recipe
    datasets: Sequence[Dataset]
    start: "Training | None" = None


def plan_training(
    recipe: Recipe,
    datasets: Sequence[Dataset],
    bases: Mapping[str, str],
    runs: epath.Path,
    share: float = 1,
    start: Training | None = None,
) -> Training:
    """One that is among the study's `runs` keeps the splits that it has. A `share` is of one data set."""
    accumulation_steps(recipe.train, devices.data_mesh().size)
    data, seed = [dataset.identity("train", "val") for dataset in datasets], recipe.seed
    prefix, code = f"{recipe.model.family}-seed{seed}-", sorted(Parts.of(recipe).code.items())

    def on(images: int) -> Training:
        own = override(recipe, {"data.shots": max(1, round(share * images))}) if share < 1 else recipe
        key = fingerprint(shaping_settings(own, bases), data, start and start.name, *code)
        return Training(prefix + key[:16], own, datasets, start)

    def stored_counts() -> dict[str, int]:
        found = [run for run in children(runs) if run.name.startswith(prefix)]
        return {run.name: _images_left(datasets[0], run) if share < 1 else 0 for run in found}

    stored = cluster.from_leader(stored_counts)
    for images in set(stored.values()):
        if stored.get((training := on(images)).name) == images:
            return training

    parts = split_together([each.examples for each in datasets], recipe.data.validation_fraction, seed)
    training = on(_count_images(parts[0]["train"]))
    for dataset, splits in zip(datasets, parts, strict=True):
        path = dataset.folder.path
        require_validation_targets(path, splits)
        require_some_left(path, splits)
        if not (examples := with_shots(path, splits, training.recipe.data.shots, seed)["train"]):
            raise UserError(f"{path} has no training images. Mark some as train.")
        require_targets(path, examples, seed)
    return training


def _images_left(dataset: Dataset, run: epath.Path) -> int:
    """To train on, beside the `run`'s validation split."""
    stored = read_splits(run)
    return _count_images([e for e in dataset.part("train") if stored.get(place_of_example(e)) != "val"])


def _count_images(examples: Sequence[Example]) -> int:
    return len({example.image_digest for example in examples})
