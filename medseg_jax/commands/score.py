"""`medseg score`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import yaml
from PIL import Image

from medseg_jax.commands.pairing import Files, Predictions, masks_in
from medseg_jax.commands.score_files import REPORT, choose_splits, refuse_others_files, write_scores
from medseg_jax.commands.truths import Mask, Truth, find_truths, read_union, require_one_size
from medseg_jax.console import track
from medseg_jax.data.images import KINDS, is_volume
from medseg_jax.data.threads import in_threads
from medseg_jax.errors import UserError, suggest
from medseg_jax.files import PathLike, absolute
from medseg_jax.metrics import Score, measure, summarise_fully
from medseg_jax.recipes import load_recipe
from medseg_jax.report.document import write_document
from medseg_jax.report.overlays import thumbnail
from medseg_jax.report.section import (
    THUMBNAIL_PIXELS,
    Picture,
    Section,
    cases_to_show,
    draw_histograms,
    draw_panels,
)
from medseg_jax.settings import DataSettings
from medseg_jax.tolerance import DEFAULT_TOLERANCE, check_tolerance

T = TypeVar("T")
Pair = tuple[Truth, Files | None]
_MISSING = ("refuse", "empty", "skip")
_SETTINGS = ("data.label", "data.window")
_BLANK = (64, 64, 64)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`missing` says what becomes of a mask that has no prediction."""

    predictions: PathLike
    masks: PathLike
    splits: Sequence[str] = ()
    tolerance: float = DEFAULT_TOLERANCE
    missing: str = "refuse"
    prediction_label: str | None = None
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def score_masks(job: Comparison, out: PathLike) -> Section:
    """Score any tool's masks, and write what `eval` writes."""
    _check(job)
    refuse_others_files(out)
    settings = _settings(job.overrides)
    truths, splits = _in_splits(find_truths(absolute(job.masks), settings), job)
    pairs, remarks, missing = _pair(truths, job)
    label, true_label = job.prediction_label, truths[0].label
    if label is None and true_label is not None:
        label = true_label if _any_has(true_label, pairs) else None
        if label is None:
            remarks.append(f"No prediction has the label {true_label}, so each one's only label counts.")

    def compare(pair: Pair) -> Score:
        prediction, (truth, spacing) = _read(pair, label)
        return measure(prediction, truth, spacing, job.tolerance)

    scores = list(track(_each(compare, pairs), len(pairs), "Scoring"))
    if settings.label is not None and not any(score.true for score in scores):
        raise UserError(f"No mask in {job.masks} has the label {settings.label}. Set data.label to another.")
    metrics = summarise_fully(scores, [truth.subject for truth, _ in pairs]) | {"resolution": "image"}
    gallery = {
        heading: [_draw(pairs[index], scores[index], label) for index in row]
        for heading, row in cases_to_show(scores).items()
    }
    title = ", ".join(filter(None, [absolute(job.masks).name, " and ".join(splits)]))
    section = Section(title, metrics, {}, remarks, draw_histograms(scores), gallery)

    identity = {
        "predictions": str(absolute(job.predictions)),
        "masks": str(absolute(job.masks)),
        "splits": splits,
        "prediction_label": label,
        "missing": job.missing,
        "set": dict(job.overrides),
    }
    rows = ((truth.name, truth.split, "", score) for (truth, _), score in zip(pairs, scores, strict=True))
    write_scores(absolute(out), section, rows, {"missing_predictions": missing, "job": identity})
    asked = yaml.safe_dump(identity, sort_keys=False, allow_unicode=True)
    write_document(absolute(out) / REPORT, absolute(job.predictions).name, [section], asked, {})
    return section


def _check(job: Comparison) -> None:
    check_tolerance(job.tolerance)
    if job.missing not in _MISSING:
        raise UserError(f"--missing cannot be {job.missing}. {suggest(job.missing, _MISSING)}")
    for path in (job.predictions, job.masks):
        if not absolute(path).exists():
            raise UserError(f"{path} does not exist.")


def _settings(overrides: Mapping[str, Any]) -> DataSettings:
    if others := [key for key in overrides if key not in _SETTINGS]:
        raise UserError(f"{others[0]} is not a setting of `medseg score`. {suggest(others[0], _SETTINGS)}")
    # Any recipe serves to check the values.
    return load_recipe("l3seg", overrides).data


def _in_splits(truths: list[Truth], job: Comparison) -> tuple[list[Truth], list[str]]:
    present = {truth.split for truth in truths if truth.split}
    if not job.splits and not present & {"test", "val"}:
        return truths, []
    names = choose_splits(job.splits, present, job.masks)
    return [truth for name in names for truth in truths if truth.split == name], names


def _pair(truths: Sequence[Truth], job: Comparison) -> tuple[list[Pair], list[str], list[str]]:
    """The pairs to score, remarks on what did not pair, and the names of the masks with no prediction."""
    root = absolute(job.predictions)
    if not root.is_dir() and len(truths) == 1:
        return [(truths[0], (root,))], [], []
    if not (found := masks_in(root) if root.is_dir() else [(root,)]):
        raise UserError(f"{job.predictions} holds no {KINDS} file. Subfolders are not searched.")
    predictions = Predictions(found)
    pairs = [(truth, predictions.take(truth.aliases, str(truth.source))) for truth in truths]
    missing = [truth.name for truth, files in pairs if files is None]
    if len(missing) == len(pairs):
        raise UserError(
            f"No file in {job.predictions} is named after one in {job.masks}: there is {found[0][0].name} "
            f"and there is {truths[0].source.name}. Name each prediction after its image, or check --split."
        )
    remarks = []
    if missing:
        some = ", ".join(missing[:5]) + (", …" if len(missing) > 5 else "")
        lacking = f"{len(missing)} of {len(pairs)} masks have no prediction ({some})"
        if job.missing == "refuse":
            raise UserError(
                f"{lacking} in {job.predictions}. Add them, or count them as empty with --missing empty, "
                "or leave them out with --missing skip."
            )
        remarks.append(
            f"{lacking}, and {'are left out' if job.missing == 'skip' else 'count as empty ones'}."
        )
    if predictions.left_over:
        remarks.append(
            f"Predictions left out, since they match none of these masks: {predictions.left_over}."
        )
    return [pair for pair in pairs if pair[1] or job.missing != "skip"], remarks, missing


def _each(function: Callable[[Pair], T], pairs: Sequence[Pair]) -> Iterator[T]:
    """Volumes go one at a time, because each may take a gigabyte."""
    has_volumes = any(is_volume(truth.source) for truth, _ in pairs)
    return map(function, pairs) if has_volumes else in_threads(function, pairs)


def _any_has(label: str, pairs: Sequence[Pair]) -> bool:
    """Whether the predictions are labelled as the masks are, and are not masks of that one label."""

    def has(pair: Pair) -> bool:
        truth, files = pair
        return files is not None and bool(read_union(files, label, truth.source)[0].any())

    return any(_each(has, pairs))


def _read(pair: Pair, label: str | None) -> tuple[np.ndarray, Mask]:
    truth, files = pair
    mask, spacing = truth.read()
    if files is None:
        return np.zeros_like(mask), (mask, spacing)
    try:
        prediction, _ = read_union(files, label, truth.source)
    except UserError as error:
        raise UserError(str(error).replace("--set data.label=", "--prediction-label ")) from None
    require_one_size(files[0], prediction, truth.source, mask)
    return prediction, (mask, spacing)


def _draw(pair: Pair, score: Score, label: str | None) -> Picture:
    (prediction, (mask, _)), truth, index = _read(pair, label), pair[0], score.fullest
    image = truth.picture(index) if truth.picture else Image.new("RGB", mask[index].shape[::-1], _BLANK)
    panels = draw_panels(thumbnail(image, THUMBNAIL_PIXELS), prediction[index], mask[index], {})
    if not truth.picture:
        del panels["Image"]
    return Picture(truth.name + (f", slice {index}" if len(mask) > 1 else ""), "", score, panels)
