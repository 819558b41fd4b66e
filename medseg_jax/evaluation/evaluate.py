"""Scoring a model against masks."""

from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from medseg_jax.config.recipes import READING_DATA, flatten, refuse_unused
from medseg_jax.config.settings import Recipe
from medseg_jax.data.formats.split_names import parse_split_names
from medseg_jax.data.known_patients import with_patients
from medseg_jax.data.overlap import Overlap
from medseg_jax.data.records import Data
from medseg_jax.data.store import first_prompts, prepare
from medseg_jax.data.volumes import name_of
from medseg_jax.errors import UserError, suggest
from medseg_jax.evaluation.job import content_digest, default_folder
from medseg_jax.evaluation.listing import list_for_scoring
from medseg_jax.evaluation.scoring import (
    RESOLUTIONS,
    Scoring,
    control_prompts,
    remarks_of,
    rows_for_table,
    summarise_examples,
)
from medseg_jax.evaluation.selection import choose_splits, require_scorable, rows_duplicating, rows_named
from medseg_jax.inference.loading import for_use, load
from medseg_jax.inference.segmenter import Segmenter
from medseg_jax.metrics.results import Scores, refuse_others_files, write_scores
from medseg_jax.metrics.tolerance import DEFAULT_TOLERANCE, check_tolerance
from medseg_jax.models.bases import digest_parameters
from medseg_jax.runtime import cluster
from medseg_jax.runtime.failures import ending_job_on_failure
from medseg_jax.runtime.process import tuned_for_work
from medseg_jax.storage.files import PathLike, absolute

_USED_KEYS = (*READING_DATA, "data.folders", "model.*", "seed", "train.batch_size", "train.micro_batch_size")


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
        overrides: As for `load`, but for keys that scoring never reads. With a segmenter, only `data` keys.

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
    refuse_unused(changes, _USED_KEYS, "an evaluation")
    segmenter, trained = _segmenter_of(model, changes)
    # Only attribution maps and shuffled prompts draw on the seed, and only gradients are rematerialised.
    is_seeded = controls or hasattr(trained.model, "attribution")
    if idle := changes.keys() & {"model.remat", *["seed"] * (not is_seeded)}:
        raise UserError(f"{min(idle)} has no effect on this evaluation, so leave it out.")
    if out is True and segmenter.folder is None:
        raise UserError("This model is saved nowhere. Give a folder as `out`.")

    recipe, (name, cases) = list_for_scoring(trained, data, changes)
    prepared = prepare(cases, segmenter.model.preprocessing)
    overlap = Overlap(prepared, cluster.from_leader(lambda: with_patients(segmenter.seen, segmenter.folder)))
    chosen = choose_splits(prepared, overlap, split, name)
    names, examples = list(chosen), [example for part in chosen.values() for example in part]
    train = [example for example in prepared if overlap.split_of(example.row) == "train"]
    unwanted = rows_named(examples, exclude) | (
        rows_duplicating(examples, train) if without_duplicates else set()
    )
    left_out = sorted({name_of(example.case) for example in examples if example.row in unwanted})
    examples = [example for example in examples if example.row not in unwanted]
    require_scorable(examples, segmenter.model, name, controls)

    # Jobs that differ in any of this get different folders.
    job = {
        "model": segmenter.folder and str(segmenter.folder),
        "weights": segmenter.digest or digest_parameters(segmenter.model.variables),
        "data": name,
        "content": content_digest(examples),
        "splits": names,
        "controls": controls,
        "resolution": resolution,
        "tolerance": tolerance,
        "exclude": sorted(exclude),
        "without_duplicates": without_duplicates,
        "set": changes,
    }
    if out and out is not True:
        cluster.from_leader(lambda: refuse_others_files(out, job))

    prompts, others = first_prompts(examples), control_prompts(examples, recipe.seed) if controls else {}
    results, *rest = Scoring(
        segmenter.predictor, examples, [prompts, *others.values()], tolerance, resolution
    ).scores()
    metrics = summarise_examples(examples, results) | {"resolution": resolution}
    if controls:
        metrics["controls"] = {
            kind: summarise_examples(examples, own) for kind, own in zip(others, rest, strict=True)
        }
    scored = [example.row for example in examples]
    metrics |= {"remarks": [], **overlap.counts(scored), "left_out": left_out, "job": job}
    metrics["remarks"] = [
        *remarks_of(segmenter.model, examples),
        *overlap.remarks(scored),
        *overlap.remarks_on_new_data(scored),
        *_remarks(trained, recipe, metrics),
    ]
    rows = rows_for_table(examples, results, lambda example: overlap.split_of(example.row))
    scores = Scores(f"{epath.Path(name).name}, {' and '.join(names)}", metrics, rows)

    def write() -> str:
        from medseg_jax.report.page import describe_results, evaluation_page  # Matplotlib is slow to import.

        saved = segmenter.folder or epath.Path()
        folder = default_folder(saved, job) if isinstance(out, bool) else absolute(out)
        title = " and ".join(names).capitalize()
        scores.section = describe_results(title, dict(scores), segmenter.predictor, examples, results)
        write_scores(folder, scores, evaluation_page(scores.section, recipe))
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


def _remarks(trained: Recipe, recipe: Recipe, metrics: Mapping[str, Any]) -> list[str]:
    job, remarks = metrics["job"], []
    if job["exclude"] or job["without_duplicates"]:
        remarks.append(f"Images left out, as asked: {len(metrics['left_out'])}. metrics.json names them.")
    for key in ("text", "label", "ignore"):
        if (value := getattr(recipe.data, key)) is not None and f"data.{key}" not in job["set"]:
            remarks.append(f"data.{key} is {value!r}, as in training; setting it to null undoes that.")
    if trained.data.text is not None and recipe.data.text is None:
        remarks.append(
            f"The data's own prompts were used, where training had data.text={trained.data.text!r}."
        )
    if job["controls"] and "shuffled" not in metrics["controls"]:
        remarks.append("The images ask for the same thing, so there is no control with shuffled prompts.")
    return remarks
