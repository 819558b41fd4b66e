"""The cases of a TFDS data set, read without TensorFlow."""

import functools
import re
from typing import Annotated, Any

import numpy as np
import pydantic
import tensorflow_datasets as tfds
from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.intensity import Window, as_hashed, require_decided
from medseg_jax.data.formats.split_names import SPLIT_NAMES, UNSPLIT
from medseg_jax.data.formats.tables import clean_prompt
from medseg_jax.data.options import Options
from medseg_jax.data.patients import Patient
from medseg_jax.data.tfds.records import WORDS, ForeignRecord, PreparedRecord, Split
from medseg_jax.errors import UserError
from medseg_jax.runtime.threads import in_threads
from medseg_jax.storage.cache import local_copy
from medseg_jax.storage.files import damaged, read_versioned_json
from medseg_jax.storage.hashes import fingerprint

# Beside the records of our own data sets: all but the pixels, so that listing them reads no image.
INDEX_FILE, INDEX_VERSION = "medseg.json", 2


class _Entry(pydantic.BaseModel):
    name: str
    file: str
    split: str
    row: pydantic.NonNegativeInt
    prompts: dict[str, list[str]]
    patient: str | None
    pseudonym: str | None = None
    label: str | None
    slice: int | None
    spacing: list[float] | None
    attribution: bool
    digests: Annotated[list[str], pydantic.Field(min_length=2, max_length=2)]


def read_cases(folder: epath.Path, options: Options) -> list[Case]:
    files = local_copy(folder)
    try:
        builder = tfds.builder_from_directory(files)
    except Exception as error:  # TFDS has no error of its own for this.
        raise UserError(f"{folder} is not a TFDS data set that can be read ({error}).") from error
    splits = {name: Split(builder, name, folder) for name in builder.info.splits}
    if (folder / INDEX_FILE).exists():
        return _indexed_cases(folder, splits, options)
    options.require_level(folder, "full", "word")
    cases: list[Case] = []
    for name, split in splits.items():
        word = re.match("[a-z]*", name.lower())
        role = SPLIT_NAMES.get(word[0] if word else "")
        if role is None and len(splits) > 1:
            raise UserError(f"{folder} has the split {name}. Only train, validation and test are understood.")
        read = functools.partial(_foreign_case, folder / name, split, role, options)
        cases += in_threads(read, range(len(split)))
    return cases


def _read_index(file: epath.Path, splits: dict[str, Split]) -> dict[str, Any]:
    kinds = {"label": str | None, "window": list[float] | str | None, "deep": bool, "levels": list[str]}
    index = read_versioned_json(file, INDEX_VERSION, cases=list[_Entry], **kinds)
    # A case moved to another split would get another's image.
    free = {(name, row) for name, split in splits.items() for row in range(len(split))}
    for entry in index["cases"]:
        if (place := (entry["split"], entry["row"])) not in free:
            raise damaged(file, f"{entry['name']} has no record of its own")
        if entry["prompts"].keys() != set(index["levels"]):
            raise damaged(file, f"{entry['name']} does not have each level of prompts")
        free.remove(place)
    return index


def _indexed_cases(folder: epath.Path, splits: dict[str, Split], options: Options) -> list[Case]:
    index = _read_index(folder / INDEX_FILE, splits)
    window: Window | None = tuple(index["window"]) if isinstance(index["window"], list) else index["window"]
    if index["deep"]:
        require_decided(options.window)
        window = window or ("bit_depth" if index["format_version"] == 1 else None)
    # Pictures are stored as they were, and this rule alone changes them.
    to_apply = options.window if options.window == "robust" and not index["deep"] else None
    for key, asked, fixed in (
        ("label", options.label, index["label"]),
        ("ignore", options.ignore, index.get("ignore")),
        ("window", options.window if index["deep"] else None, window),
    ):
        if asked is not None and asked != fixed:
            raise UserError(
                f"data.{key} is {asked}, but {folder} was prepared with {fixed or 'none'}. "
                f"Prepare it again with that data.{key}."
            )
    options.require_level(folder, *index["levels"])
    path_of = functools.cache(folder.joinpath)
    return [
        Case(
            entry["name"],
            path_of(entry["file"]),
            (),
            tuple(entry["prompts"][options.level]),
            None if entry["split"] == UNSPLIT else SPLIT_NAMES[entry["split"]],
            entry["patient"] and Patient(entry["patient"], entry.get("pseudonym")),
            entry["label"],
            path_of(entry["file"]) if entry["attribution"] else None,
            slice=entry["slice"],
            window=to_apply or window,
            ignore=index.get("ignore"),
            source=PreparedRecord(
                splits[entry["split"]],
                entry["row"],
                tuple(entry["digests"]),
                entry["spacing"] and tuple(entry["spacing"]),
                to_apply,
            ),
        )
        for entry in index["cases"]
    ]


def _foreign_case(folder: epath.Path, split: Split, role: str | None, options: Options, row: int) -> Case:
    values = split[row]
    texts, names, patients = (_texts(values.get(key, ())) for key in WORDS)
    name = names[0] if names else f"{folder.name}-{row}"
    image, mask = values["image"], values["mask"]
    reading = [options.label, as_hashed(options.window), *filter(None, [options.ignore])]
    digests = fingerprint(image), fingerprint(mask, np.shape(mask), *reading)
    return Case(
        name,
        folder / str(row),
        (),
        tuple(clean_prompt(text, f"{folder}, record {row}") for text in texts),
        role,
        patients[0] if patients else None,
        options.label,
        window=options.window,
        source=ForeignRecord(split, row, digests),
    )


def _texts(value: Any) -> list[str]:
    items = np.ravel(np.array(value, object))
    texts = (item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in items)
    return [text for text in texts if text.strip()]
