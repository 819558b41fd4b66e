"""What every layout is read into."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from etils import epath
from jaxtyping import Bool
from PIL import Image

from medseg_jax.data.formats.images import DecodedImage
from medseg_jax.data.formats.intensity import Window
from medseg_jax.data.formats.masks import Labels

FolderSettings = tuple[tuple[str, Any], ...]


class Sample(NamedTuple):
    """`ignored` pixels count for nothing, and `labels` is what the truth was chosen from."""

    picture: DecodedImage
    truth: Bool[np.ndarray, "h w"]
    attribution: Image.Image | None = None
    ignored: Bool[np.ndarray, "h w"] | None = None
    labels: Labels | None = None


class Source(Protocol):
    """Where a case's pixels are, if not in files."""

    @property
    def digests(self) -> tuple[str, str]:
        """A hash of the image, and one of all else that shapes its pixels and truth."""

    def read(self, case: "Case") -> Sample: ...


@dataclasses.dataclass(frozen=True, slots=True)
class Case:
    """An image with its truth, which is the union of `masks`.

    `prompts` are wordings of one request: training draws among them and evaluation takes the first.
    `attribution` is a ready-made map, and `model_settings` are the model's keys that its folder sets.
    The cases of one volume share their `image`, and differ in their `slice`. A case that has a `source`
    is read from there, and its paths only name it.
    """

    name: str
    image: epath.Path
    masks: tuple[epath.Path, ...]
    prompts: tuple[str, ...] = ()
    split: str | None = None
    patient: str | None = None
    label: str | None = None
    attribution: epath.Path | None = None
    model_settings: FolderSettings = ()
    slice: int | None = None
    window: Window | None = None
    source: Source | None = None
    ignore: str | None = None

    @property
    def prompt(self) -> str:
        return self.prompts[0] if self.prompts else ""

    def but(self, **changes: Any) -> "Case":
        return dataclasses.replace(self, **changes)


def shared_patients(cases: Sequence[Case]) -> Iterator[str]:
    """A sentence about each patient who is in two splits."""
    examples: dict[str, dict[str, Case]] = collections.defaultdict(dict)
    for case in cases:
        if case.patient:
            examples[case.patient].setdefault(case.split or "train", case)
    for patient, by_split in examples.items():
        if len(by_split) > 1:
            places = " and ".join(f"{split} ({case.image.name})" for split, case in by_split.items())
            yield f"One patient, {patient}, is in {places}. Keep each patient in one split."
