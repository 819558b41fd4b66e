"""Which examples train, validate and test."""

import collections
import hashlib
from collections.abc import Mapping, Sequence, Set

from medseg_jax.config.settings import DataSettings
from medseg_jax.data.formats.split_names import SPLITS
from medseg_jax.data.store import Example
from medseg_jax.errors import UserError

Splits = dict[str, list[Example]]
# The digests of the images that a model was trained and validated on, by split.
Seen = Mapping[str, Set[str]]


def as_seen(lists: Mapping[str, Sequence[str]]) -> Seen:
    return {name: set(digests) for name, digests in lists.items()}


def choose_splits(
    name: str, examples: Sequence[Example], settings: DataSettings, seed: int, seen: Seen | None = None
) -> Splits:
    """What a run takes from the data set called `name`: its splits, with train cut down to any shots."""
    splits = split_for_training(examples, settings.validation_fraction, seed, seen)
    if settings.shots:
        splits["train"] = _choose_shots(name, splits["train"], settings.shots, seed)
    return splits


def require_targets(name: str, train: Sequence[Example], seed: int) -> None:
    if train and not any(example.has_truth() for example in train):
        raise UserError(
            f"With seed {seed}, every training mask of {name} is empty. Check the masks, and data.label."
        )


def add_seen(seen: Mapping[str, Sequence[str]], splits: Splits) -> dict[str, list[str]]:
    """What a model has `seen` once it has trained and validated on `splits`, in the form that is stored."""
    return {
        name: sorted({example.image_digest for example in splits[name]}.union(seen.get(name, ())))
        for name in ("train", "val")
    }


def split_for_training(
    examples: Sequence[Example], validation_fraction: float, seed: int, seen: Seen | None = None
) -> Splits:
    """One folder's own splits. Without a validation split, a seeded share of train becomes one.

    For a model that has `seen` some of the images, that share begins with those it was validated on, and
    has none that it was trained on.
    """
    splits = {name: [e for e in examples if (e.case.split or "train") == name] for name in SPLITS}
    if splits["val"]:
        return splits

    groups, met = _groups(splits["train"]), _met(splits["train"], seen or {"train": set(), "val": set()})
    candidates = [name for name in groups if met[name] != "train"]
    wanted = validation_fraction * len(splits["train"])
    # A group far larger than the share, such as the patient "unknown", comes last.
    candidates.sort(key=lambda name: (met[name] != "val", len(groups[name]) > 2 * wanted, _rank(name, seed)))
    held_out: set[int] = set()
    for name in candidates[: len(groups) - 1]:
        if len(held_out) < wanted and (not held_out or len(groups[name]) <= 2 * wanted):
            held_out.update(example.row for example in groups[name])
    return {
        "train": [example for example in splits["train"] if example.row not in held_out],
        "val": [example for example in splits["train"] if example.row in held_out],
        "test": splits["test"],
    }


def _choose_shots(name: str, examples: Sequence[Example], count: int, seed: int) -> list[Example]:
    """A seeded choice of `count` images. A larger choice with the same seed contains it."""
    images = sorted(
        {example.image_digest for example in examples}, key=lambda image: _rank(f"shot {image}", seed)
    )
    if len(images) < count:
        raise UserError(
            f"data.shots is {count}, but only {len(images)} images of {name} are left to train on. Lower it."
        )
    chosen = set(images[:count])
    return [example for example in examples if example.image_digest in chosen]


def split_for_evaluation(examples: Sequence[Example], seen: Seen) -> Splits:
    """One folder's splits as a model met them.

    In a folder without splits, the images and patients that it never met are the test split.
    """
    met = _met(examples, seen)
    role = {example.row: met[name] for name, group in _groups(examples).items() for example in group}
    splits: Splits = {name: [] for name in SPLITS}
    for example in examples:
        drawn = (
            example.case.split == "train"
            and role[example.row] == "val"
            and example.image_digest in seen["val"]
        )
        splits["val" if drawn else example.case.split or role[example.row]].append(example)
    return splits


def _met(examples: Sequence[Example], seen: Seen) -> dict[str, str]:
    """For each group, the split in which the model met any of it, or else test."""
    return {
        name: next((s for s in ("train", "val") if any(e.image_digest in seen[s] for e in group)), "test")
        for name, group in _groups(examples).items()
    }


def _rank(name: str, seed: int) -> bytes:
    """A place in a seeded order that does not depend on the order of rows."""
    return hashlib.sha256(f"{seed} {name}".encode()).digest()


def _groups(examples: Sequence[Example]) -> dict[str, list[Example]]:
    """Examples that must stay on one side: a patient's, and those that share an image."""
    patients = {e.image_digest: e.case.patient for e in examples if e.case.patient}
    groups = collections.defaultdict(list)
    for example in examples:
        groups[patients.get(example.image_digest, example.image_digest)].append(example)
    return groups
