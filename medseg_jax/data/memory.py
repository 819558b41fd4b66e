"""What a model remembers of the images that it met, and how it knows them and their patients again."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from medseg_jax.data.groups import comparable, identity_of, is_filler, miniatures_of
from medseg_jax.data.known_patients import Seen, met_patients
from medseg_jax.data.sketches import are_among, sketches_of
from medseg_jax.data.store import Example

_MET, _SKETCHES = ("train", "val"), "_sketches"


class Recognised(NamedTuple):
    """Indices of examples: the very `files` that a model met, those with `copies`, and its `patients`."""

    files: set[int]
    copies: set[int]
    patients: set[int]

    def any(self) -> set[int]:
        return self.copies | self.patients


def add_seen(seen: Seen, splits: Mapping[str, Sequence[Example]]) -> dict[str, list[str]]:
    """What a model stores once it has trained and validated on `splits` too."""
    added = {}
    for name in _MET:
        examples = splits[name]
        added[name] = {example.image_digest for example in examples}
        added[name + _SKETCHES] = set(sketches_of(miniatures_of(examples, comparable(examples))))
    return {key: sorted(values.union(seen.get(key, ()))) for key, values in added.items()}


def recognise(examples: Sequence[Example], seen: Seen, split: str) -> Recognised:
    """What the model met in this `split`."""
    digests, trained = set(seen.get(split, ())), set(seen.get("train", ()))
    files = {i for i, e in enumerate(examples) if e.image_digest in digests and not is_filler(e)}
    others = [i for i in comparable(examples) if i not in files and examples[i].image_digest not in trained]
    found = are_among(miniatures_of(examples, others), seen.get(split + _SKETCHES, ()))
    copies = files | whole_images(examples, [i for i, is_copy in zip(others, found, strict=True) if is_copy])
    patients = list(map(identity_of, examples))
    known = met_patients(set(filter(None, patients)), seen, split)
    # Slices that show only the scanner's table are alike in all patients.
    known.update(filter(None, (patients[i] for i in copies if i in files or examples[i].has_truth())))
    return Recognised(files, copies, {index for index, patient in enumerate(patients) if patient in known})


def whole_images(examples: Sequence[Example], indices: Collection[int]) -> set[int]:
    """With the other slices of each volume among them."""
    digests = {examples[index].image_digest for index in indices}
    return {index for index, example in enumerate(examples) if example.image_digest in digests}
