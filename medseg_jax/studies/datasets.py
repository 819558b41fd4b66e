"""A study's data sets: named, read, and each with test images of its own."""

import csv
import dataclasses
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from medseg_jax.config.recipes import with_folders
from medseg_jax.config.settings import DataSettings, Folder, Recipe
from medseg_jax.data.case import Case
from medseg_jax.data.layouts import read_cases
from medseg_jax.data.lookup import children
from medseg_jax.data.patients import Patient
from medseg_jax.data.splits import split_for_training
from medseg_jax.data.store import Example
from medseg_jax.errors import UserError
from medseg_jax.runtime import cluster
from medseg_jax.storage import cache
from medseg_jax.storage.files import absolute, write_atomically
from medseg_jax.storage.hashes import fingerprint
from medseg_jax.studies.definition import Published
from medseg_jax.studies.recognition import recognise
from medseg_jax.training.run import Run
from medseg_jax.training.stored_splits import place_of_example, read_splits

_TEST_FRACTION, _TEST_SEED = 0.2, 0


@dataclasses.dataclass(frozen=True)
class Dataset:
    """With `relisted`, the study has changed the splits or prompts that `folder` itself gives."""

    name: str
    folder: Folder
    examples: Sequence[Example]
    relisted: bool = False

    def part(self, *splits: str) -> list[Example]:
        return [example for example in self.examples if example.case.split in splits]

    def identity(self, *splits: str) -> str:
        """A hash of all that these splits bring to a result, wherever their files lie."""
        content = [
            (e.image_digest, e.truth_digest, e.case.prompts, e.case.split, e.case.patient)
            for e in self.part(*splits)
        ]
        own = self.folder.model_dump(exclude={"path"}, exclude_defaults=True)
        return fingerprint(content, sorted(own.items()))

    def entry(self) -> dict[str, Any]:
        """For a recipe's `data.folders`. Ask just before use: a new list lives in the cache."""
        if not self.relisted:
            return self.folder.model_dump()
        cases = [example.case for example in self.examples]
        header, labels = ["image", "mask", "text", "split", "patient"], {case.label for case in cases}
        rows = [(c.image, m, c.prompt, c.split, _written_patient(c), c.label) for c in cases for m in c.masks]
        header += ["mask_value"] * (len(labels) > 1)
        text = io.StringIO()
        # Not `write_csv`, whose guard against formulas would change prompts. No person opens this file.
        csv.writer(text).writerows([header, *dict.fromkeys(row[: len(header)] for row in rows)])
        stem = re.sub(r"\W+", "-", self.name)
        table = cache.claim(f"table-{fingerprint(text.getvalue())}") / f"{stem}.csv"
        write_atomically(table, text.getvalue())
        label = labels.pop() if len(labels) == 1 else None
        return self.folder.model_dump() | {"path": str(table), "prompts": "full", "label": label}


def _written_patient(case: Case) -> str | None:
    """A DICOM patient's name is not their ID, which is read from the file again."""
    return case.patient if case.patient and Patient(case.patient) == case.patient else None


def name_folders(
    data: Sequence[str], recipe: Recipe, published: Mapping[str, Published]
) -> dict[str, Folder]:
    """`data` has paths, or `NAME=PATH`. The paper's data sets come first, whatever the order given."""
    paths, given = [], {}
    for argument in data:
        match = None if absolute(argument).exists() else re.fullmatch(r"([^=/]+)=(.+)", argument)
        paths.append(match[2] if match else argument)
        if match:
            given[str(absolute(match[2]))] = match[1]

    folders: dict[str, Folder] = {}
    for folder in with_folders(recipe, paths).data.folders:
        cases = read_cases(folder, recipe.data)
        name = given.get(folder.path) or recognise(cases)
        if name is None:
            name = epath.Path(folder.path).name
            # A folder's name alone earns it none of the paper's figures.
            name += " (unrecognised)" if name in published else ""
        if name in folders:
            raise UserError(
                f"{folders[name].path} and {folder.path} are both {name}. Leave one out, or name them, "
                "as in --data first=DIR second=DIR."
            )
        if name in published and not any(case.prompts for case in cases):
            folder = folder.model_copy(update={"text": published[name].text})
        folders[name] = folder
    order = [*(name for name in published if name in folders), *sorted(folders.keys() - published.keys())]
    return {name: folders[name] for name in order}


def with_test_split(dataset: Dataset, settings: DataSettings, runs: epath.Path) -> Dataset:
    """Where there is none, that of the study's `runs`, or else a fifth of train for every row and seed."""
    examples = dataset.examples
    if dataset.part("test") and all(example.case.split for example in examples):
        return dataset
    drawn = set()
    if not dataset.part("test"):
        pool = [example for example in examples if example.case.split != "val"]
        drawn = set(cluster.from_leader(lambda: _stored_test_rows(examples, runs)))
        drawn = drawn or {e.row for e in split_for_training(pool, _TEST_FRACTION, _TEST_SEED)["val"]}
        if not drawn:
            raise UserError(
                f"{dataset.folder.path} has no test split, and too few training images or patients to "
                "draw one from. Mark some images as test."
            )
    examples = [_changed(e, split="test" if e.row in drawn else e.case.split or "train") for e in examples]
    return _relisted(dataset, examples, settings, "It has no test split. Give it a table with a split column")


def _stored_test_rows(examples: Sequence[Example], runs: epath.Path) -> list[int]:
    """From a run that lists all these examples, or would but for its shots."""
    places = {example.row: place_of_example(example) for example in examples}
    for run in children(runs):
        stored = read_splits(run)
        rows = [row for row, place in places.items() if stored.get(place) == "test"]
        if rows and (stored.keys() >= set(places.values()) or _has_shots(run)):
            return rows
    return []


def _has_shots(run: epath.Path) -> bool:
    return bool(Run(run).record()["recipe"]["data"]["shots"])


def with_prompts(dataset: Dataset, prompts: Mapping[epath.Path, Sequence[str]]) -> Dataset:
    """Its test images alone, each with the first of its `prompts`."""
    examples = [_changed(e, prompts=(prompts[e.case.image][0],)) for e in dataset.part("test")]
    dataset = dataclasses.replace(dataset, folder=dataset.folder.model_copy(update={"text": None}))
    return _relisted(dataset, examples, DataSettings(), "For long prompts, give its image files")


def _changed(example: Example, **changes: Any) -> Example:
    return dataclasses.replace(example, case=dataclasses.replace(example.case, **changes))


def _relisted(dataset: Dataset, examples: Sequence[Example], settings: DataSettings, remedy: str) -> Dataset:
    def essence(case: Case) -> tuple[object, ...]:
        return case.image, case.masks, case.slice, case.prompts, case.split, case.label

    dataset = dataclasses.replace(dataset, examples=examples, relisted=True)
    refusal = UserError(f"The study cannot list {dataset.folder.path} as a table. {remedy}.")
    try:
        listed = read_cases(Folder(**dataset.entry()), settings)
    except UserError as error:
        raise refusal from error
    if list(map(essence, listed)) != [essence(example.case) for example in examples]:
        raise refusal
    return dataset
