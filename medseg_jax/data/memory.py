"""What a model remembers of the data that it met, and how it knows that data again.

The model keeps digests and sketches of images. Patients stay in its run, which is not passed on: whatever
could confirm an ID would let a stranger try them all.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from etils import epath

from medseg_jax.data.groups import comparable, identity_of, is_filler, miniatures_of
from medseg_jax.data.sketches import are_among, sketches_of
from medseg_jax.data.store import Example
from medseg_jax.storage.files import read_versioned_json, write_json
from medseg_jax.storage.hashes import fingerprint

# Under `train` and `val` the digests of image files, and under the same with a suffix what else is known.
Seen = Mapping[str, Collection[str]]
_MET, _SKETCHES, _PATIENTS = ("train", "val"), "_sketches", "_patients"
_PATIENTS_FILE, _FORMAT_VERSION = "patients.json", 1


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


def write_patients(run: epath.Path, seen: Seen, splits: Mapping[str, Sequence[Example]]) -> None:
    added = {name + _PATIENTS: set(filter(None, map(_patient_of, splits[name]))) for name in _MET}
    content = {key: sorted(patients.union(seen.get(key, ()))) for key, patients in added.items()}
    write_json(run / _PATIENTS_FILE, {"format_version": _FORMAT_VERSION, **content})


def with_patients(seen: Seen, model: epath.Path | None) -> Seen:
    """Of the run that the `model`'s folder lies in, if it does."""
    if model is None or not (file := model.parent / _PATIENTS_FILE).exists():
        return seen
    stored = read_versioned_json(file, _FORMAT_VERSION)
    return {**seen, **{name + _PATIENTS: stored[name + _PATIENTS] for name in _MET}}


def has_forgotten_patients(seen: Seen) -> bool:
    return bool(seen.get("train")) and "train" + _PATIENTS not in seen


def recognise(examples: Sequence[Example], seen: Seen, split: str) -> Recognised:
    """What the model met in this `split`."""
    digests, known = set(seen.get(split, ())), set(seen.get(split + _PATIENTS, ()))
    files = {i for i, e in enumerate(examples) if e.image_digest in digests and not is_filler(e)}
    trained = set(seen.get("train", ()))
    others = [i for i in comparable(examples) if i not in files and examples[i].image_digest not in trained]
    found = are_among(miniatures_of(examples, others), seen.get(split + _SKETCHES, ()))
    copies = files | whole_images(examples, [i for i, is_copy in zip(others, found, strict=True) if is_copy])
    # Slices that show only the scanner's table are alike in all patients.
    patients = list(map(_patient_of, examples))
    known.update(filter(None, (patients[i] for i in copies if i in files or examples[i].has_truth())))
    return Recognised(files, copies, {index for index, patient in enumerate(patients) if patient in known})


def whole_images(examples: Sequence[Example], indices: Collection[int]) -> set[int]:
    """With the other slices of each volume among them."""
    digests = {examples[index].image_digest for index in indices}
    return {index for index, example in enumerate(examples) if example.image_digest in digests}


def _patient_of(example: Example) -> str | None:
    return (identity := identity_of(example)) and fingerprint("patient", identity)
