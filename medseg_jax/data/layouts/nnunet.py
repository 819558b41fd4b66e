"""nnU-Net's raw layout and the Medical Segmentation Decathlon's: `imagesTr`, `labelsTr` and their like."""

import json
import re
from typing import Any

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import stem_of
from medseg_jax.data.layouts.folders import remark_on_unused
from medseg_jax.data.layouts.table import read_table_of_cases
from medseg_jax.data.layouts.table_files import tables_in
from medseg_jax.data.lookup import ImageFinder, child, images_in
from medseg_jax.data.options import Options
from medseg_jax.errors import UserError

_SPLITS = {"Tr": "train", "Va": "val", "Val": "val", "Ts": "test"}
_CHANNEL = re.compile(r"(.+)_(\d{4})")
_PATIENT = re.compile(r"(patient|subject|sub)[-_]?\d+", re.I)


def read_nnunet(root: epath.Path, options: Options) -> list[Case]:
    """Test images without labels, as challenges publish them, are left out."""
    images, labels, description = (child(root, name) for name in ("imagesTr", "labelsTr", "dataset.json"))
    if images is None or labels is None or tables_in(root).keys() - {description}:
        return []
    options.require_level(root, "full", "word")
    facts, cases = _read_facts(description), []
    # The Decathlon lists its files, in its own order. nnU-Net 1 lists names that lack the channel.
    if description and facts.get("training") and not _has_channels(images, labels):
        channels = facts.get("modality")
        if isinstance(channels, dict) and len(channels) > 1:
            raise _several_channels(root, ", ".join(map(str, channels.values())))
        cases = read_table_of_cases(description, options) or []
    listed = {case.image.parent for case in cases}
    for ending, split in _SPLITS.items():
        images, labels = child(root, f"images{ending}"), child(root, f"labels{ending}")
        if images and images not in listed and (split == "train" or images_in(labels)):
            cases += _paired(images, labels, split, options)
    return cases


def _read_facts(description: epath.Path | None) -> dict[str, Any]:
    facts = json.loads(description.read_bytes()) if description else {}  # `tables_in` found it valid.
    return facts if isinstance(facts, dict) else {}


def _has_channels(images: epath.Path, labels: epath.Path) -> bool:
    return {stem_of(path) for path in images_in(images)}.isdisjoint(map(stem_of, images_in(labels)))


def _paired(images: epath.Path, labels: epath.Path | None, split: str, options: Options) -> list[Case]:
    finder, cases = ImageFinder(), []
    for image in images_in(images):
        name = stem_of(image)
        if not finder.find(name, labels) and (match := _CHANNEL.fullmatch(name)):
            if int(match[2]) and finder.find(f"{match[1]}_0000", images):
                raise _several_channels(images, f"{match[1]}_0000, {name}")
            name = match[1]
        if mask := finder.find(name, labels):
            patient = match[0] if (match := _PATIENT.match(name)) else None
            cases.append(Case(name, image, (mask,), (), split, patient, options.label))
        else:
            options.problems.report(
                f"{image} has no label called {name} in {labels}. Add it, or remove the image."
            )
    remark_on_unused(labels, cases, "has no image of the same name", options)
    return cases


def _several_channels(folder: epath.Path, names: str) -> UserError:
    return UserError(
        f"{folder} has several channels for each case ({names}), but a model takes one. "
        "Keep one channel, or list the files of one in a table."
    )
