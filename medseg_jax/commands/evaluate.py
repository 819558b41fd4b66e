"""`medseg eval`."""

from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from medseg_jax.data.case import SPLITS
from medseg_jax.data.folders import read_folders, require_prompts
from medseg_jax.data.splits import split_for_evaluation
from medseg_jax.data.store import prepare
from medseg_jax.errors import UserError, suggest
from medseg_jax.evaluator import control_prompts, first_prompts, score
from medseg_jax.files import PathLike, absolute, write_csv, write_json
from medseg_jax.metrics import summarise
from medseg_jax.recipes import with_folders
from medseg_jax.report.page import Section, describe_results, write_report
from medseg_jax.saved_model import read_saved_model
from medseg_jax.segmenter import Segmenter, load_saved

_PER_IMAGE = ("name", "split", "prompt", "dice", "iou", "overlap_pixels", "predicted_pixels", "true_pixels")


def evaluate(
    run: PathLike,
    data: str,
    split: str | None,
    controls: bool,
    out: PathLike | None,
    overrides: Mapping[str, Any],
) -> tuple[Section, epath.Path]:
    """Score a saved model. Returns the results, and the folder that they were written to."""
    names = list(dict.fromkeys(name.strip().lower() for name in split.split(","))) if split else []
    for name in names:
        if name not in SPLITS:
            raise UserError(f"--split {name} is not a split. {suggest(name, SPLITS)}")
    if out is not None and (absolute(out) / "run.json").exists():
        raise UserError(f"{out} is a run, whose report would be overwritten. Choose another --out.")
    saved = read_saved_model(run)
    return evaluate_segmenter(
        load_saved(saved, overrides), saved.seen, data, names, controls, absolute(run), out
    )


def evaluate_segmenter(
    segmenter: Segmenter,
    seen: Mapping[str, Sequence[str]],
    data: str,
    names: Sequence[str],
    controls: bool,
    run: epath.Path,
    out: PathLike | None,
) -> tuple[Section, epath.Path]:
    """With no split `names`, this takes test, or else val."""
    recipe = with_folders(segmenter.recipe, [data])
    (cases,) = read_folders(recipe.data)
    splits = split_for_evaluation(prepare(cases, segmenter.model.preprocessing), seen)
    names = names or ["test" if splits["test"] else "val"]
    for name in names:
        if not splits[name]:
            present = ", ".join(other for other in SPLITS if splits[other])
            raise UserError(f"{data} has no {name} images. Choose with --split among: {present}.")
    examples = [example for name in names for example in splits[name]]
    require_prompts([example.case for example in examples], segmenter.model)
    if controls and not all(segmenter.model.reads_prompt(example.case) for example in examples):
        raise UserError("--controls would show nothing, because this model reads no prompt for these images.")

    prompts = first_prompts(examples)
    overlaps = score(segmenter, examples, prompts)
    others = control_prompts(prompts, recipe.seed) if controls else {}
    control_metrics = {name: summarise(score(segmenter, examples, texts)) for name, texts in others.items()}
    title = f"{absolute(data).name}, {' and '.join(names)}"
    section = describe_results(title, segmenter, examples, overlaps, control_metrics)

    folder = absolute(out) if out else run / "eval" / "-".join([absolute(data).stem, *names])
    split_of = [name for name in names for _ in splits[name]]
    rows = [
        (example.case.name, name, prompt, o.dice, o.iou, o.both, o.predicted, o.true)
        for example, name, prompt, o in zip(examples, split_of, prompts, overlaps, strict=True)
    ]
    write_csv(folder / "per_image.csv", _PER_IMAGE, rows)
    context = {
        "model": str(run),
        "data": str(absolute(data)),
        "splits": list(names),
        "remarks": section.remarks,
    }
    write_json(
        folder / "metrics.json",
        section.metrics | context | ({"controls": control_metrics} if controls else {}),
    )
    write_report(folder / "report.html", run.name, recipe, [section])
    return section, folder
