"""What every layout is read into."""

import dataclasses

from etils import epath

SPLITS = ("train", "val", "test")


@dataclasses.dataclass(frozen=True)
class Case:
    """An image with its truth, which is the union of `masks`.

    `prompts` are wordings of one request: training draws among them and evaluation takes the first.
    """

    name: str
    image: epath.Path
    masks: tuple[epath.Path, ...]
    prompts: tuple[str, ...] = ()
    split: str | None = None
    patient: str | None = None
    label: str | None = None
