"""What the images to score share with those that trained and chose a model."""

from collections.abc import Sequence
from typing import Any

from medseg_jax.data.groups import comparable, identity_of, is_filler, near_links
from medseg_jax.data.known_patients import Seen, has_forgotten_patients
from medseg_jax.data.memory import recognise, whole_images
from medseg_jax.data.store import Example
from medseg_jax.data.volumes import volumes_of

_SERIAL_DIGITS = 3


class Overlap:
    """Near-duplicates are found only of those training images that are among the `examples`."""

    def __init__(self, examples: Sequence[Example], seen: Seen) -> None:
        self._examples, self._seen = examples, seen
        self._trained, self._validated = (recognise(examples, seen, split) for split in ("train", "val"))
        shown, copies = comparable(examples), self._trained.copies
        links = near_links(examples, [i for i in shown if i in copies], [i for i in shown if i not in copies])
        self._near = whole_images(examples, [link.second for link in links])
        self._met_in_training = self._trained.any() | self._near
        self._met_in_validation = self._validated.any()

    def split_of(self, index: int) -> str:
        """The data's own, but for a validation split that was drawn from its train split.

        In data without splits, what the model never met is the test split.
        """
        example = self._examples[index]
        was_held_out = index in self._validated.files and index not in self._trained.files
        if index in self._met_in_training and not was_held_out:
            met = "train"
        else:
            met = "val" if index in self._met_in_validation else "test"
        was_drawn = met == "val" and (index in self._validated.copies or is_filler(example))
        return "val" if example.case.split == "train" and was_drawn else example.case.split or met

    def rests_on_serial_numbers(self) -> bool:
        """Whether all that the model knows here is IDs such as 1, 2 and 3, which any data set may have."""
        met = [
            identity_of(self._examples[i]) or "" for i in self._trained.patients | self._validated.patients
        ]
        is_serial = all(each.isdigit() and len(each) <= _SERIAL_DIGITS for each in met)
        return bool(met) and is_serial and not (self._trained.copies or self._validated.copies)

    def counts(self, scored: Sequence[int]) -> dict[str, Any]:
        """For `metrics.json`. A volume counts once."""
        firsts = {scored[volume.start] for volume in volumes_of([self._examples[i].case for i in scored])}
        kinds = {
            "copies": self._trained.copies,
            "near_duplicates": self._near,
            "patients": self._trained.patients,
        }
        return {
            "trained_on": len(firsts & self._met_in_training),
            "overlap": {kind: len(firsts & indices) for kind, indices in kinds.items()},
            "validated_on": len(firsts & self._met_in_validation),
        }

    def leaks(self, scored: Sequence[int], which: str = "these images") -> list[str]:
        """A sentence for each way in which training met them."""
        sentences = {
            "copies": "The model was trained on {} of {}, or on copies of them",
            "near_duplicates": "The model was trained on near-duplicates of {} of {}",
            "patients": "The model was trained on the patients (going by their IDs) of {} of {}",
        }
        counts = self.counts(scored)["overlap"]
        return [
            f"{text.format(counts[kind], which)}, so their scores are too high."
            for kind, text in sentences.items()
            if counts[kind]
        ]

    def remarks(self, scored: Sequence[int]) -> list[str]:
        remarks = self.leaks(scored)
        if count := self.counts(scored)["validated_on"]:
            remarks.append(
                f"The validation that chose the model had {count} of these images, or their patients, "
                "so their scores are optimistic. Report a test split's."
            )
        return remarks

    def remarks_on_new_data(self, scored: Sequence[int]) -> list[str]:
        """What was not scored though its files are new, and what could not be checked."""
        met, remarks = self._met_in_training | self._met_in_validation, []
        new = sorted(met - self._trained.files - self._validated.files - set(scored))
        if count := len(volumes_of([case for i in new if not (case := self._examples[i].case).split])):
            remarks.append(
                "Not scored, as the model met a copy, a near-duplicate or the patient's ID: "
                f"{count} more. They count as train or val."
            )
        is_blind = has_forgotten_patients(self._seen) and not self._trained.files
        if is_blind and any(self._examples[index].case.patient for index in scored):
            remarks.append(
                "Whether the model was trained on these patients is unknown. Only its run records that, "
                "and DICOM patients only for the user who trained it."
            )
        return remarks
