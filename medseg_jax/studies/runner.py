"""`medseg study`: training and scoring whatever a study's folder still lacks."""

import dataclasses
import gc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from medseg_jax.config.recipes import override
from medseg_jax.data.lookup import children
from medseg_jax.errors import UserError
from medseg_jax.evaluation.evaluate import evaluate
from medseg_jax.inference.loading import load
from medseg_jax.inference.segmenter import Segmenter
from medseg_jax.models.extras import TunedByWord
from medseg_jax.runtime import cluster
from medseg_jax.runtime.console import say
from medseg_jax.storage.files import PathLike, absolute, read_versioned_json, write_json
from medseg_jax.studies.datasets import name_folders
from medseg_jax.studies.plan import Cell, Planner
from medseg_jax.studies.settings import Settings
from medseg_jax.studies.table import METRICS, Result, Table
from medseg_jax.studies.trainings import Training
from medseg_jax.training.run import Run
from medseg_jax.training.train import train

FORMAT_VERSION = 1
_STAMP = {"format_version": FORMAT_VERSION}
# Each is written last, so it vouches for its folder: the study's, a run's and a cell's.
_STUDIES, _FINISHED, _RESULT = "studies.json", "finished.json", "result.json"


@dataclasses.dataclass(frozen=True)
class Order:
    """What the command was given, beside the study and its folder."""

    data: Sequence[str] = ()
    only: Sequence[str] = ()
    prompts: str | None = None
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dry_run: bool = False


def run_study(source: str, out: PathLike, order: Order) -> Table:
    """Run or resume a study. Every process of a job calls it."""
    folder, settings = absolute(out), Settings.of(source, order.overrides)
    cluster.from_leader(lambda: _check_folder(folder))
    folders = name_folders(order.data, settings.base, settings.study.datasets)
    planner = Planner(settings, folders, order.only, order.prompts, folder / "runs")
    for name, each in folders.items():
        say(f"{name}: {each.path}")
    say("Checking the data, and each row's model.")
    lines = planner.lines()

    # A seed at a time, so that the whole table has a first value early.
    turns = [(line, line.cells[i]) for i in range(len(settings.study.seeds)) for line in lines if line.cells]
    results = cluster.from_leader(lambda: _read_results(folder, [cell for _, cell in turns]))
    table = Table(epath.Path(source).stem, settings.study, lines, results)
    runs = {each.name: each for _, cell in turns for each in (cell.training, cell.training.start) if each}
    cluster.from_leader(lambda: _check_losses(runs.values(), folder / "runs"))
    scores = {cell.path for _, cell in turns}
    say(f"Runs: {len(runs)}. Scores: {len(scores)}, of which {len(results)} are done.")
    if order.dry_run:
        return table

    cluster.from_leader(lambda: write_json(folder / _STUDIES, _STAMP))
    cluster.from_leader(lambda: table.write(folder))
    for number, (line, cell) in enumerate(turns, start=1):
        if cell.path not in results:
            gc.collect()  # The last model lies in reference cycles.
            say(f"[{number}/{len(turns)}] {line.row.name}, {line.dataset}, seed {cell.training.recipe.seed}")
            results[cell.path] = _score(cell, folder)
            cluster.from_leader(lambda: table.write(folder))
    return table


def _check_folder(folder: epath.Path) -> None:
    if (folder / _STUDIES).exists():
        read_versioned_json(folder / _STUDIES, FORMAT_VERSION)
    elif folder.is_file() or any(not path.name.startswith(".") for path in children(folder)):
        raise UserError(f"{folder} is not empty and holds no study. Choose a new folder for `out`.")


def _check_losses(trainings: Iterable[Training], runs: epath.Path) -> None:
    for training in trainings:
        if Run(runs / training.name).had_other_loss(training.recipe):
            raise UserError(
                f"{runs / training.name} was trained with other code for the loss. Choose a new `out`."
            )


def _read_results(folder: epath.Path, cells: Sequence[Cell]) -> dict[str, Result]:
    files = {cell.path: folder / cell.path / _RESULT for cell in cells}
    required = {**dict.fromkeys(METRICS, float), "remarks": list[str]}
    return {
        path: read_versioned_json(file, FORMAT_VERSION, **required)
        for path, file in files.items()
        if file.exists()
    }


def _train(training: Training, runs: epath.Path) -> Segmenter | None:
    """Finish a run. Returns its best model, unless it was finished before."""
    run = runs / training.name
    if cluster.from_leader((run / _FINISHED).exists):
        return None
    changes: dict[str, Any] = {}
    if training.start:
        _train(training.start, runs)
        gc.collect()
        changes["init"] = str(runs / training.start.name)
    changes["data.folders"] = [dataset.entry() for dataset in training.datasets]
    segmenter = train(override(training.recipe, changes), None, run, _bases(training))
    cluster.from_leader(lambda: write_json(run / _FINISHED, _STAMP))
    return segmenter


def _score(cell: Cell, folder: epath.Path) -> Result:
    runs = folder / "runs"
    segmenter = _train(cell.training, runs) or load(runs / cell.training.name, _bases(cell.training))
    entry, changes = cell.dataset.entry(), dict[str, Any]()
    if cell.word is not None:
        changes["data.text"] = None
        if isinstance(segmenter.model, TunedByWord):  # They must not change along with the prompt.
            entry |= segmenter.model.settings_for_word(cell.word, cell.dataset.examples[0].case)
    changes["data.folders"] = [entry]
    scores = evaluate(segmenter, entry["path"], split="test", out=folder / cell.path, overrides=changes)

    def record() -> Result:
        result = _STAMP | {key: scores[key] for key in (*METRICS, "remarks")}
        write_json(folder / cell.path / _RESULT, result)
        return result

    return cluster.from_leader(record)


def _bases(training: Training) -> dict[str, str]:
    """Where the pretrained models are now, which may not be where an earlier run found them."""
    return {f"model.{key}": source for key, source in training.recipe.model.bases.items()}
