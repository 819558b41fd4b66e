"""Which examples train, validate and test."""

from collections.abc import Collection, Sequence

from medseg_jax.data.drawing import draw_validation, rank
from medseg_jax.data.formats.split_names import SPLITS
from medseg_jax.data.known_patients import Seen
from medseg_jax.data.store import Example
from medseg_jax.errors import UserError
from medseg_jax.runtime import cluster

Splits = dict[str, list[Example]]


def split_together(
    data_sets: Sequence[Sequence[Example]], validation_fraction: float, seed: int, seen: Seen | None = None
) -> list[Splits]:
    """Each data set's splits. Where there is no validation split, a seeded share of train becomes one.

    For a model that has `seen` some of the images, that share begins with those it was validated on, and
    has none that it was trained on. A collective, since hosts may round similarities differently.
    """
    drawn = cluster.from_leader(lambda: draw_validation(data_sets, validation_fraction, seed, seen or {}))
    return [with_validation(examples, set(own)) for examples, own in zip(data_sets, drawn, strict=True)]


def split_for_training(
    examples: Sequence[Example], validation_fraction: float, seed: int, seen: Seen | None = None
) -> Splits:
    """As `split_together`, for one data set."""
    return split_together([examples], validation_fraction, seed, seen)[0]


def with_validation(examples: Sequence[Example], drawn: Collection[int]) -> Splits:
    """The examples' own splits, except that those at the indices `drawn` validate."""
    splits: Splits = {name: [] for name in SPLITS}
    for index, example in enumerate(examples):
        splits["val" if index in drawn else example.case.split or "train"].append(example)
    return splits


def with_shots(name: str, splits: Splits, count: int | None, seed: int) -> Splits:
    """With train cut down to a seeded choice of `count` images. A larger choice contains a smaller."""
    if not count:
        return splits
    images = sorted({e.image_digest for e in splits["train"]}, key=lambda image: rank(f"shot {image}", seed))
    if len(images) < count:
        raise UserError(
            f"data.shots is {count}, but only {len(images)} images of {name} are left to train on. Lower it."
        )
    chosen = set(images[:count])
    return splits | {"train": [example for example in splits["train"] if example.image_digest in chosen]}


def joined(parts: Sequence[Splits]) -> Splits:
    return {name: [example for part in parts for example in part[name]] for name in SPLITS}


def require_some_left(name: str, splits: Splits) -> None:
    if not splits["train"] and any(example.case.split != "val" for example in splits["val"]):
        raise UserError(
            f"No image of {name} is left to train on: each is a copy of another folder's validation image, "
            "or has its patient's ID. If equal IDs are different people's, make them differ. Otherwise mark "
            "these images as val."
        )


def require_targets(name: str, train: Sequence[Example], seed: int) -> None:
    if train and not any(map(Example.has_truth, train)):
        raise UserError(
            f"With seed {seed}, every training mask of {name} is empty. Check the masks, and data.label."
        )


def require_validation_targets(name: str, splits: Splits) -> None:
    given = [example for example in splits["val"] if example.case.split == "val"]
    if given and any(map(Example.has_truth, splits["train"])) and not any(map(Example.has_truth, given)):
        raise UserError(
            f"Every validation mask of {name} is empty, so the model that predicts least would count as the "
            "best. Move images with a target into val, or mark none as val, so that a split is drawn."
        )
