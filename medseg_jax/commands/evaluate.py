"""`medseg eval`."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from medseg_jax import cluster
from medseg_jax.data.case import SPLITS
from medseg_jax.data.folders import read_folders, require_prompts
from medseg_jax.data.splits import as_seen, split_for_evaluation
from medseg_jax.data.store import Example, prepare
from medseg_jax.errors import UserError, suggest
from medseg_jax.evaluator import control_prompts, first_prompts, score
from medseg_jax.files import PathLike, absolute, write_csv, write_json
from medseg_jax.metrics import summarise
from medseg_jax.recipes import override, with_folders
from medseg_jax.report.page import Section, describe_results, write_report
from medseg_jax.saved_model import SavedModel, read_saved_model
from medseg_jax.segmenter import Segmenter, load_saved
from medseg_jax.settings import Recipe

_FILES = ("metrics.json", "per_image.csv", "report.html")
_PER_IMAGE = ("name", "split", "prompt", "dice", "iou", "overlap_pixels", "predicted_pixels", "true_pixels")


@dataclasses.dataclass(frozen=True)
class Job:
    """With no `splits`, it takes test, or else val."""

    data: str
    splits: Sequence[str] = ()
    controls: bool = False
    out: PathLike | None = None
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def evaluate(run: PathLike, job: Job) -> tuple[Section, epath.Path]:
    """Score a saved model. Returns the results, and the folder that they were written to."""
    for name in job.splits:
        if name not in SPLITS:
            raise UserError(f"--split {name} is not a split. {suggest(name, SPLITS)}")
    if job.out is not None and _earlier_job(absolute(job.out)) is None:
        raise UserError(
            f"{job.out} has a report or scores that are not from `medseg eval`. Choose another --out."
        )
    saved = read_saved_model(run)
    return evaluate_segmenter(load_saved(saved, job.overrides), saved, job)


def evaluate_segmenter(segmenter: Segmenter, saved: SavedModel, job: Job) -> tuple[Section, epath.Path]:
    recipe, seen = _recipe_for(segmenter.recipe, job), as_seen(saved.seen)
    (cases,) = read_folders(recipe.data)
    splits = split_for_evaluation(prepare(cases, segmenter.model.preprocessing), seen)
    names = list(job.splits) or ["test" if splits["test"] else "val"]
    for name in names:
        if not splits[name]:
            present = ", ".join(other for other in SPLITS if splits[other])
            raise UserError(f"{job.data} has no {name} images. Choose with --split among: {present}.")
    examples = [example for name in names for example in splits[name]]
    _check(examples, segmenter, job)

    prompts = first_prompts(examples)
    overlaps = score(segmenter, examples, prompts)
    others = control_prompts(prompts, recipe.seed) if job.controls else {}
    controls = {name: summarise(score(segmenter, examples, texts)) for name, texts in others.items()}
    title = f"{absolute(job.data).name}, {' and '.join(names)}"
    if cluster.is_leader():
        section = describe_results(title, segmenter, examples, overlaps, controls)
    else:
        section = Section(title, summarise(overlaps), controls, [], "", {})
    trained_on = sum(example.image_digest in seen["train"] for example in examples)
    section.remarks.extend(_remarks(recipe, job, trained_on, prompts))

    identity = {
        "model": str(saved.folder),
        "data": str(absolute(job.data)),
        "splits": names,
        "set": dict(job.overrides),
    }

    def write() -> str:
        folder = absolute(job.out) if job.out else _default_folder(saved, identity)
        metrics_file, per_image_file, report_file = (folder / name for name in _FILES)
        extras = {"trained_on": trained_on, "remarks": section.remarks, "job": identity}
        write_json(metrics_file, section.metrics | ({"controls": controls} if controls else {}) | extras)
        split_of = [name for name in names for _ in splits[name]]
        rows = [
            (example.case.name, name, prompt, o.dice, o.iou, o.both, o.predicted, o.true)
            for example, name, prompt, o in zip(examples, split_of, prompts, overlaps, strict=True)
        ]
        write_csv(per_image_file, _PER_IMAGE, rows)
        write_report(report_file, f"{saved.folder.parent.name}/{saved.folder.name}", recipe, [section])
        return str(folder)

    return section, epath.Path(cluster.from_leader(write))


def _recipe_for(trained: Recipe, job: Job) -> Recipe:
    """A folder that the model trained on keeps its own settings, except where the command sets them."""
    recipe = with_folders(trained, [job.data])
    unset = {key.rpartition(".")[2]: None for key in job.overrides}
    entries = [folder.model_dump() for folder in recipe.data.folders]
    entries = [entry | {key: None for key in entry if key in unset} for entry in entries]
    if any(entry != entries[0] for entry in entries):
        raise UserError(f"The model trained on {job.data} in several ways. Choose with --set data.label=...")
    return override(recipe, {"data.folders": entries[:1]})


def _check(examples: Sequence[Example], segmenter: Segmenter, job: Job) -> None:
    cases = [example.case for example in examples]
    require_prompts(cases, segmenter.model)
    if job.controls and not all(map(segmenter.model.reads_prompt, cases)):
        raise UserError("--controls would show nothing, because this model reads no prompt for these images.")
    if cases[0].label and not any(example.read()[0]["mask"].any() for example in examples):
        raise UserError(
            f"No mask in {job.data} has the label {cases[0].label}. Set data.label to another, "
            "or to null for masks with one label."
        )


def _remarks(recipe: Recipe, job: Job, trained_on: int, prompts: Sequence[str]) -> list[str]:
    remarks = [f"The model was trained on {trained_on} of these images."] if trained_on else []
    for key in ("text", "label"):
        if (value := getattr(recipe.data, key)) is not None and f"data.{key}" not in job.overrides:
            remarks.append(f"data.{key} is {value!r}, as in training; --set data.{key}=null undoes that.")
    if job.controls and len(set(prompts)) == 1:
        remarks.append("All images have one prompt, so shuffling changes nothing.")
    return remarks


def _default_folder(saved: SavedModel, identity: Mapping[str, Any]) -> epath.Path:
    """Never inside the model's folder, which gets passed on: the report shows images."""
    run, parts = saved.folder.parent, [epath.Path(identity["data"]).stem, *identity["splits"]]
    if (run / "run.json").exists():
        parent, parts = run / "eval", parts if saved.folder.name == "model" else [*parts, saved.folder.name]
    else:
        parent = run / f"{saved.folder.name}-eval"
    folders = (parent / "-".join([*parts, *([str(n)] if n > 1 else [])]) for n in itertools.count(1))
    return next(folder for folder in folders if _earlier_job(folder) in ({}, identity))


def _earlier_job(folder: epath.Path) -> Mapping[str, Any] | None:
    """The job whose results are in `folder`: empty if there are none, and None if they are not ours."""
    if not any((folder / name).exists() for name in _FILES):
        return {}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads((folder / _FILES[0]).read_bytes())["job"]
    return None
