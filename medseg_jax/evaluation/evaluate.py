"""Scoring a model against masks."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from medseg_jax.config.recipes import flatten, override
from medseg_jax.config.settings import DataSettings, Recipe
from medseg_jax.data.folders import RECORDS, list_data, with_data
from medseg_jax.data.formats.split_names import choose_split_names, parse_split_names
from medseg_jax.data.records import Data
from medseg_jax.data.splits import as_seen, split_for_evaluation
from medseg_jax.data.store import Example, first_prompts, prepare
from medseg_jax.data.volumes import name_of, volumes_of
from medseg_jax.errors import UserError, suggest
from medseg_jax.evaluation.exclusion import rows_duplicating, rows_named
from medseg_jax.evaluation.scoring import (
    RESOLUTIONS,
    Scoring,
    control_prompts,
    remarks_of,
    rows_for_table,
    summarise_examples,
)
from medseg_jax.inference.loading import for_use, load
from medseg_jax.inference.segmenter import Segmenter, window_for_new_images
from medseg_jax.metrics.results import REPORT, Scores, earlier_job, refuse_others_files, write_scores
from medseg_jax.metrics.tolerance import DEFAULT_TOLERANCE, check_tolerance
from medseg_jax.models.examples import require_prompts
from medseg_jax.models.model import Model
from medseg_jax.runtime import cluster
from medseg_jax.runtime.failures import ending_job_on_failure
from medseg_jax.runtime.process import tuned_for_work
from medseg_jax.storage.files import PathLike, absolute


@ending_job_on_failure()
@tuned_for_work()
def evaluate(
    model: Segmenter | PathLike,
    data: Data,
    *,
    split: str | Sequence[str] | None = None,
    controls: bool = False,
    resolution: str = "image",
    tolerance: float = DEFAULT_TOLERANCE,
    exclude: Sequence[str] = (),
    without_duplicates: bool = False,
    out: PathLike | bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Scores:
    """Score a model against masks. In a job that it has joined, every process must call it.

    Args:
        model: A segmenter, a run or a model's folder.
        data: A folder, a table or records, as for `train`.
        split: Among train, val and test. By default test, or else val. In data without splits, test is
            whatever the model has not met.
        controls: Also score empty and shuffled prompts.
        resolution: Score at each `image`'s own size, or at the `model`'s.
        tolerance: For the surface distance, in millimetres where they are known, or else pixels.
        exclude: Names of images to leave out.
        without_duplicates: Leave out near-duplicates of the train split's images.
        out: A folder for `metrics.json`, `per_image.csv` and `report.html`. True picks one beside the model.
        overrides: As for `load`. With a segmenter, only `data` keys.

    Returns:
        What `metrics.json` holds, as a dictionary.

    Example:
        scores = medseg_jax.evaluate("runs/mine", "scans", split="test")
        print(scores["dice_mean"], scores["intervals"]["dice_mean"])
    """
    # These mistakes need not wait for the model.
    check_tolerance(tolerance)
    parse_split_names(split)
    if resolution not in RESOLUTIONS:
        raise UserError(f"`resolution` cannot be {resolution}. {suggest(str(resolution), RESOLUTIONS)}")
    if out and out is not True:
        refuse_others_files(out)
    changes, exclude = flatten(overrides or {}), [exclude] if isinstance(exclude, str) else exclude
    segmenter, trained = _segmenter_of(model, changes)
    if out is True and segmenter.folder is None:
        raise UserError("This model is saved nowhere. Give a folder as `out`.")

    recipe, records = _recipe_for(trained, data, changes)
    ((name, cases),), seen = list_data(_data_for(trained, recipe), records), as_seen(segmenter.seen)
    splits = split_for_evaluation(prepare(cases, segmenter.model.preprocessing), seen)
    names = choose_split_names(split, [each for each, part in splits.items() if part], name)
    split_of = {example.row: each for each in names for example in splits[each]}
    examples = [example for each in names for example in splits[each]]
    unwanted = rows_named(examples, exclude) | (
        rows_duplicating(examples, splits["train"]) if without_duplicates else set()
    )
    left_out = sorted({name_of(example.case) for example in examples if example.row in unwanted})
    examples = [example for example in examples if example.row not in unwanted]
    _check(examples, segmenter.model, name, controls)

    prompts, others = first_prompts(examples), control_prompts(examples, recipe.seed) if controls else {}
    results, *rest = Scoring(
        segmenter.predictor, examples, [prompts, *others.values()], tolerance, resolution
    ).scores()
    volumes = volumes_of([example.case for example in examples])
    trained_on = sum(examples[volume.start].image_digest in seen["train"] for volume in volumes)
    # Jobs that differ in any of this get different folders.
    job = {
        "model": segmenter.folder and str(segmenter.folder),
        "data": name,
        "splits": names,
        "resolution": resolution,
        "tolerance": tolerance,
        "exclude": sorted(exclude),
        "without_duplicates": without_duplicates,
        "set": changes,
    }
    metrics = summarise_examples(examples, results) | {"resolution": resolution}
    if controls:
        metrics["controls"] = {
            kind: summarise_examples(examples, own) for kind, own in zip(others, rest, strict=True)
        }
    metrics |= {
        "remarks": [],
        "trained_on": trained_on,
        "left_out": left_out,
        "job": job,
    }
    metrics["remarks"] = remarks_of(segmenter.model, examples) + _remarks(recipe, metrics, prompts)
    rows = rows_for_table(examples, results, lambda example: split_of[example.row])
    scores = Scores(f"{epath.Path(name).name}, {' and '.join(names)}", metrics, rows)

    def write() -> str:
        from medseg_jax.report.page import describe_results, write_report  # Matplotlib is slow to import.

        saved = segmenter.folder or epath.Path("unsaved", "model")
        folder = _default_folder(saved, scores["job"]) if isinstance(out, bool) else absolute(out)
        scores.section = section = describe_results(
            scores.title, dict(scores), segmenter.predictor, examples, results
        )
        write_scores(folder, scores)
        write_report(folder / REPORT, f"{saved.parent.name}/{saved.name}", recipe, [section])
        return str(folder)

    scores.folder = epath.Path(cluster.from_leader(write)) if out else None
    return scores


def _segmenter_of(model: Segmenter | PathLike, overrides: Mapping[str, Any]) -> tuple[Segmenter, Recipe]:
    if not isinstance(model, Segmenter):
        segmenter = load(model, overrides)
        return segmenter, segmenter.recipe
    if others := [key for key in overrides if not key.startswith("data.")]:
        raise UserError(
            f"{others[0]} cannot change in a segmenter that is loaded. Give the model's folder instead."
        )
    return model, for_use(model.recipe, overrides)


def _recipe_for(
    trained: Recipe, data: Data, overrides: Mapping[str, Any]
) -> tuple[Recipe, Sequence[object] | None]:
    """A folder that the model trained on keeps its own settings, except where the `overrides` set them."""
    recipe, records = with_data(trained, data)
    # `model.text` names an encoder, and has nothing to do with a folder's `text`.
    unset = {
        key.rpartition(".")[2] for key in overrides.keys() - {f"model.{key}" for key in trained.model.bases}
    }
    entries = [folder.model_dump() for folder in recipe.data.folders]
    entries = [entry | {key: None for key in entry if key in unset} for entry in entries]
    if len({entry["path"] for entry in entries}) > 1:
        raise UserError("One `data` folder is scored at a time.")
    if any(entry != entries[0] for entry in entries):
        raise UserError(
            f"The model trained on {entries[0]['path']} in several ways. Choose with `data.label=...`."
        )
    return override(recipe, {"data.folders": entries[:1]}), records


def _data_for(trained: Recipe, recipe: Recipe) -> DataSettings:
    """New data gets the window that `predict` would give it, which may be undecided."""
    known = {str(absolute(folder.path)) for folder in trained.data.folders}
    is_new = known.isdisjoint(folder.path for folder in recipe.data.folders)
    return (
        recipe.data.model_copy(update={"window": window_for_new_images(trained)}) if is_new else recipe.data
    )


def _check(examples: Sequence[Example], model: Model, data: str, controls: bool) -> None:
    if not (cases := [example.case for example in examples]):
        raise UserError(f"No image of {data} is left to score. Leave out fewer, or choose another `split`.")
    require_prompts(cases, model)
    if controls and not all(map(model.reads_prompt, cases)):
        raise UserError("`controls` would show nothing, because this model reads no prompt for these images.")
    if cases[0].label and not any(example.has_truth() for example in examples):
        raise UserError(
            f"No mask in {data} has the label {cases[0].label}. Set data.label to another, "
            "or to null for masks with one label."
        )


def _remarks(recipe: Recipe, metrics: Mapping[str, Any], prompts: Sequence[str]) -> list[str]:
    job, trained_on = metrics["job"], metrics["trained_on"]
    remarks = [f"The model was trained on {trained_on} of these images."] if trained_on else []
    if job["exclude"] or job["without_duplicates"]:
        remarks.append(f"Images left out, as asked: {len(metrics['left_out'])}. metrics.json names them.")
    for key in ("text", "label"):
        if (value := getattr(recipe.data, key)) is not None and f"data.{key}" not in job["set"]:
            remarks.append(f"data.{key} is {value!r}, as in training; setting it to null undoes that.")
    if "controls" in metrics and len(set(prompts)) == 1:
        remarks.append("All images have one prompt, so shuffling changes nothing.")
    return remarks


def _default_folder(model: epath.Path, job: Mapping[str, Any]) -> epath.Path:
    """Never inside the model's folder, which gets passed on: the report shows images."""
    run, parts = model.parent, [epath.Path(job["data"]).stem, *job["splits"]]
    if (run / "run.json").exists():
        parent, parts = run / "eval", parts if model.name == "model" else [*parts, model.name]
    else:
        parent = run / f"{model.name}-eval"
    folders = (parent / "-".join([*parts, *([str(n)] if n > 1 else [])]) for n in itertools.count(1))
    # One program's records cannot be told from another's by their name.
    reusable = [{}] if job["data"] == RECORDS else [{}, job]
    return next(folder for folder in folders if earlier_job(folder) in reusable)
