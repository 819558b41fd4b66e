"""Which examples train, validate and test."""

import collections
import hashlib
from collections.abc import Collection, Mapping, Sequence

from medseg_jax.data.case import SPLITS
from medseg_jax.data.store import Example
from medseg_jax.errors import UserError

Splits = dict[str, list[Example]]


def split_for_training(examples: Sequence[Example], validation_fraction: float, seed: int) -> Splits:
    """One folder's own splits. Without a validation split, a seeded share of train becomes one."""
    splits = {name: [e for e in examples if (e.case.split or "train") == name] for name in SPLITS}
    if splits["val"]:
        return splits

    groups = _groups(splits["train"])
    ranked = sorted(groups, key=lambda name: _rank(name, seed))
    held_out: set[int] = set()
    for name in ranked[:-1]:
        if len(held_out) < validation_fraction * len(splits["train"]):
            held_out.update(example.row for example in groups[name])
    return {
        "train": [example for example in splits["train"] if example.row not in held_out],
        "val": [example for example in splits["train"] if example.row in held_out],
        "test": splits["test"],
    }


def choose_shots(examples: Sequence[Example], count: int, seed: int) -> list[Example]:
    """A seeded choice of `count` images. A larger choice with the same seed contains it."""
    images = sorted(
        {example.image_digest for example in examples}, key=lambda image: _rank(f"shot {image}", seed)
    )
    if len(images) < count:
        raise UserError(
            f"data.shots is {count}, but only {len(images)} images are left to train on. Lower it."
        )
    chosen = set(images[:count])
    return [example for example in examples if example.image_digest in chosen]


def split_for_evaluation(examples: Sequence[Example], seen: Mapping[str, Collection[str]]) -> Splits:
    """One folder's splits as a model met them, given the digests of the images that it has `seen`.

    In a folder without splits, the images that it never met are the test split.
    """
    trained_on, validated_on = set(seen["train"]), set(seen["val"]) - set(seen["train"])
    splits: Splits = {name: [] for name in SPLITS}
    for example in examples:
        split, digest = example.case.split, example.image_digest
        if split in (None, "train") and digest in validated_on:
            split = "val"
        splits[split or ("train" if digest in trained_on else "test")].append(example)
    return splits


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
