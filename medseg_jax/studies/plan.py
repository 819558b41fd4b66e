"""Every run and score of a study, checked before anything trains.

Each is named by a hash of all that shapes it, a user's own code included.
So equal ones are shared, and none is ever stale.
"""

import dataclasses
import functools
import gc
from collections.abc import Mapping, Sequence

from etils import epath

from medseg_jax.config.recipes import override
from medseg_jax.config.settings import DataSettings, Folder, Recipe
from medseg_jax.data.layouts import read_cases
from medseg_jax.data.preprocessing import Preprocessing
from medseg_jax.data.prompt_table import prompts_from_table
from medseg_jax.data.store import first_prompts, prepare
from medseg_jax.errors import UserError, suggest
from medseg_jax.models.examples import load_frozen_parts, require_prompts
from medseg_jax.models.model import Model
from medseg_jax.models.registry import build_model, measure_model
from medseg_jax.storage.code import code_fingerprint
from medseg_jax.storage.files import absolute
from medseg_jax.storage.hashes import fingerprint
from medseg_jax.studies.datasets import Dataset, with_prompts, with_test_split
from medseg_jax.studies.definition import Row
from medseg_jax.studies.settings import Settings
from medseg_jax.studies.trainings import Training, plan_training


@dataclasses.dataclass(frozen=True)
class Cell:
    """One model on one data set's test images. `word` is the prompt that long ones have replaced."""

    training: Training
    dataset: Dataset
    word: str | None = None

    @functools.cached_property
    def path(self) -> str:
        """Of its results, within the study's folder."""
        key = fingerprint(self.dataset.identity("test"), self.word)
        return f"runs/{self.training.name}/eval/test-{key[:12]}"


@dataclasses.dataclass(frozen=True)
class Line:
    """A line of the table, with a cell for each seed. Where it cannot be run, `absence` says why."""

    row: Row
    dataset: str
    cells: Sequence[Cell] = ()
    costs: Mapping[str, float] = dataclasses.field(default_factory=dict)
    departures: Sequence[str] = ()
    absence: str | None = None


class Planner:
    def __init__(
        self,
        settings: Settings,
        folders: Mapping[str, Folder],
        only: Sequence[str],
        prompts: str | None,
        runs: epath.Path,
    ) -> None:
        self.settings, self.study, self.folders, self.prompts = settings, settings.study, folders, prompts
        self.targets = [
            name for name in folders if (name in only if only else name not in self.study.unscored)
        ]
        self._datasets: dict[tuple[str, DataSettings, str], Dataset] = {}
        self._held: Model | None = None
        self._runs = runs
        if unknown := [name for name in only if name not in folders]:
            raise UserError(
                f"--only {unknown[0]} is not one of the data sets. {suggest(unknown[0], folders)}"
            )
        if self.study.protocol == "leave-one-out" and len(folders) < 2:
            raise UserError("This study scores each data set after training on the others. Give two or more.")
        if not self.targets:
            raise UserError("This study scores none of these data sets. Choose one with --only.")
        if any(row.long_prompts for row in self.study.rows) != bool(prompts):
            raise UserError(
                "This study has no row with long prompts. Leave out --prompts."
                if prompts
                else "This study needs --prompts TABLE, with the columns image and text, for the test images."
            )

    def lines(self) -> list[Line]:
        # A mistyped setting in the last row is found before a model loads for the first.
        departures = [self.settings.departures(row) for row in self.study.rows]
        lines = [
            line for each in zip(self.study.rows, departures, strict=True) for line in self._row_lines(*each)
        ]
        self._held = None
        if not any(line.cells for line in lines):
            raise UserError(str(lines[0].absence))
        return sorted(lines, key=lambda line: self.targets.index(line.dataset))

    def _row_lines(self, row: Row, departures: list[str]) -> list[Line]:
        recipe, within = self.settings.recipe(row), self.study.protocol == "within"
        needed = self.targets if within else list(self.folders)
        absences = {name: why for name in needed if (why := self._absence(name, recipe.data))}
        if absences and not within:
            raise UserError(f"In the row {row.name}: {next(iter(absences.values()))}")
        lines = [Line(row, name, absence=why) for name, why in absences.items()]
        if len(absences) == len(needed):
            return lines

        model = self._model(recipe)
        datasets = {n: self._read(n, recipe.data, model.preprocessing) for n in needed if n not in absences}
        scored = [datasets[name] for name in self.targets if name in datasets]
        asked = self._with_long_prompts(scored) if row.long_prompts else scored
        for dataset in [*datasets.values(), *(asked if row.long_prompts else ())]:
            _check_dataset(model, dataset, row)
        bases = model.provenance().base_hashes()
        costs = self._costs(recipe)

        for target, shown in zip(scored, asked, strict=True):
            sources = [target] if within else [each for each in datasets.values() if each is not target]
            if not within:
                _require_unseen(target, sources)
            word = first_prompts(target.part("test"))[0] if row.long_prompts else None
            cells = []
            for seed in self.study.seeds:
                training = plan_training(
                    override(recipe, {"seed": seed}), sources, bases, self._runs, row.share
                )
                if row.adapt:
                    adaptation = override(self.settings.adaptation(row), {"seed": seed})
                    training = plan_training(adaptation, [target], bases, self._runs, start=training)
                cells.append(Cell(training, shown, word))
            found = [*departures, *self._data_departures(target, sources)]
            lines.append(Line(row, target.name, cells, costs, found))
        return lines

    def _model(self, recipe: Recipe) -> Model:
        """Only one is held at a time, and rows that follow each other share it."""
        if self._held is None or self._held.settings != recipe.model:
            self._held = None
            gc.collect()  # A model lies in reference cycles.
            self._held = build_model(recipe)
        return self._held

    def _absence(self, name: str, data: DataSettings) -> str | None:
        """Why a data set cannot be read at a row's level of prompts, if so."""
        folder, usual = self.folders[name], self.settings.base.data
        if data.prompts == usual.prompts:
            return None
        try:
            prompts = [case.prompts for case in read_cases(folder, data)]
        except UserError:
            prompts = None
        if prompts is None or prompts == [case.prompts for case in read_cases(folder, usual)]:
            return f"{name} has no separate prompts at the level {data.prompts}."
        return None

    def _read(self, name: str, data: DataSettings, preprocessing: Preprocessing) -> Dataset:
        folder, key = self.folders[name], (name, data, code_fingerprint(preprocessing, with_own_code=True))
        if key not in self._datasets:
            examples = prepare(read_cases(folder, data), preprocessing)
            self._datasets[key] = with_test_split(Dataset(name, folder, examples), data, self._runs)
        return self._datasets[key]

    def _with_long_prompts(self, datasets: Sequence[Dataset]) -> list[Dataset]:
        # All at once, so that a name which fits images of two data sets is refused.
        images = [example.case.image for dataset in datasets for example in dataset.part("test")]
        prompts = prompts_from_table(absolute(str(self.prompts)), list(dict.fromkeys(images)))
        return [with_prompts(dataset, prompts) for dataset in datasets]

    def _costs(self, recipe: Recipe) -> dict[str, float]:
        if not self.study.costs:
            return {}
        facts = measure_model(recipe)
        return {
            "parameters": facts["trainable_parameters"] / 1e6,
            "gflops": facts["multiply_adds"]["total"] / 1e9,
        }

    def _data_departures(self, target: Dataset, sources: Sequence[Dataset]) -> list[str]:
        published, found = self.study.datasets, []
        names, others = [each.name for each in sources], [name for name in published if name != target.name]
        if self.study.protocol != "within" and target.name in published and names != others:
            found.append(f"For {target.name}, training is on {', '.join(names)}, not {', '.join(others)}.")
        for name, dataset in {each.name: each for each in (target, *sources)}.items():
            paper = published.get(name)
            if paper is None:
                found.append(f"{name} is not one of the paper's data sets.")
            elif counts := [
                f"{len(dataset.part(split))} {split} images, not {count}"
                for split, count in paper.model_dump(exclude={"text"}, exclude_none=True).items()
                if count != len(dataset.part(split))
            ]:
                found.append(f"{name} has {'; '.join(counts)}.")
            if dataset.relisted:
                found.append(f"{name} does not give every split, so the study completed them.")
            if paper and paper.text and set(first_prompts(dataset.examples)) != {paper.text}:
                found.append(f"{name} has other prompts than {paper.text!r}.")
            if any(example.case.attribution for example in dataset.examples):
                found.append(f"{name} brings its own attribution maps.")
            own = dataset.folder.model_dump(exclude={"path", "text"}, exclude_none=True)
            found += [f"{name} has its own {key}, {value}." for key, value in own.items() if paper]
        return found


def _check_dataset(model: Model, dataset: Dataset, row: Row) -> None:
    """Refuse now what training and scoring would refuse later, and load the frozen models that they need."""
    cases, path = [example.case for example in dataset.examples], dataset.folder.path
    if (row.long_prompts or "model.attribution" in row.set) and any(case.attribution for case in cases):
        raise UserError(
            f"{path} has ready-made attribution maps, so the row {row.name} would change nothing. "
            "Give a copy without them."
        )
    if row.long_prompts and not all(map(model.reads_prompt, cases)):
        raise UserError(f"The row {row.name} has long prompts, but with these settings its model reads none.")
    if not any(example.has_truth() for example in dataset.part("test")):
        raise UserError(f"Every test mask of {path} is empty. Check the masks, and data.label.")
    require_prompts(cases, model)
    load_frozen_parts(model, dataset.examples)


def _require_unseen(target: Dataset, sources: Sequence[Dataset]) -> None:
    images = {example.image_digest: example.case.image for example in target.examples}
    for source in sources:
        if twin := next((e for e in source.part("train", "val") if e.image_digest in images), None):
            raise UserError(
                f"{twin.case.image} of {source.name} is also {images[twin.image_digest]} of {target.name}, "
                "which must stay unseen. Remove it from one of them."
            )
