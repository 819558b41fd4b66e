"""Scoring any tool's masks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath
from PIL import Image

from medseg_jax.config.recipes import data_settings, flatten
from medseg_jax.data.formats.images import KINDS
from medseg_jax.data.formats.split_names import choose_split_names
from medseg_jax.data.overlays import thumbnail
from medseg_jax.data.records import as_sequence, is_one_image, is_path
from medseg_jax.errors import UserError, suggest
from medseg_jax.evaluation.masks_compared import Pair, PairReader, measure_all
from medseg_jax.evaluation.pairing import Predictions, masks_in
from medseg_jax.evaluation.truths import (
    ListedMask,
    Truth,
    find_truths,
    listed_truths,
)
from medseg_jax.metrics.results import Scores, refuse_others_files, write_scores
from medseg_jax.metrics.scores import Score, summarise_fully
from medseg_jax.metrics.tolerance import DEFAULT_TOLERANCE, check_tolerance
from medseg_jax.report.document import score_page
from medseg_jax.report.section import (
    THUMBNAIL_PIXELS,
    GalleryItem,
    Section,
    cases_to_show,
    draw_histograms,
    draw_panels,
)
from medseg_jax.runtime.failures import user_errors
from medseg_jax.runtime.process import tuned_for_work
from medseg_jax.storage.files import PathLike, absolute
from medseg_jax.storage.hashes import fingerprint
from medseg_jax.storage.links import data_path

_MISSING = ("refuse", "empty", "skip")
_SETTINGS = ("data.label", "data.ignore", "data.window")
_BLANK = (64, 64, 64)
_IN_MEMORY = "the list"


@user_errors()
@tuned_for_work()
def score(
    predictions: PathLike | Iterable[Any],
    masks: PathLike | Iterable[Any],
    *,
    split: str | Sequence[str] | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    missing: str = "refuse",
    prediction_label: str | int | None = None,
    out: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Scores:
    """Score any tool's masks as `evaluate` would. It needs no model, and does not import JAX.

    Args:
        predictions: A file or a folder, which pairs with the masks by name. Or an iterable of arrays or
            paths, which pairs by position: booleans, labels, or probabilities, which are cut at a half.
        masks: The truth, likewise. It may also be a data folder, a table or records.
        split: Where the masks have splits: by default test, or else val.
        tolerance: For the surface distance, in millimetres where they are known, or else pixels.
        missing: Whether to `refuse` a mask that has no prediction, count that as `empty`, or `skip` it.
        prediction_label: The predictions' label, if it is not `data.label`.
        out: A folder for `metrics.json`, `per_image.csv` and `report.html`.
        overrides: `data.label`, `data.ignore` and `data.window`.

    Returns:
        What `metrics.json` holds, as a dictionary.

    Example:
        scores = medseg_jax.score(segmenter.predict_each(images, "lung"), masks)
        print(scores["dice_pooled"])
    """
    changes = flatten(overrides or {})
    _check(predictions, masks, tolerance, missing, changes)
    if out:
        refuse_others_files(out)
    settings, names = (
        data_settings(changes),
        [str(absolute(x)) if is_path(x) else _IN_MEMORY for x in (predictions, masks)],
    )
    found = (
        find_truths(data_path(masks), settings)
        if is_path(masks)
        else listed_truths(_one_each(masks, "`masks`"), settings)
    )
    truths, splits = _in_splits(found, split, names[1])
    if is_path(predictions):
        pairs, remarks, absent = _pair_by_name(truths, absolute(predictions), names[1], missing)
    else:
        pairs, remarks, absent = (
            _pair_by_position(found, truths, _one_each(predictions, "`predictions`"), splits),
            [],
            [],
        )
    label = None if prediction_label is None else str(prediction_label)
    job: dict[str, Any] = {"predictions": names[0], "masks": names[1], "splits": splits}
    job |= {"prediction_label": label, "tolerance": tolerance, "missing": missing, "set": changes}
    if out and _IN_MEMORY not in names:
        refuse_others_files(out, job)
    results, reader, on_reading = measure_all(pairs, PairReader(label, settings.ignore, {}), tolerance)
    if settings.label is not None and not any(result.true for result in results):
        raise UserError(f"No mask in {names[1]} has the label {settings.label}. Set data.label to another.")
    if _IN_MEMORY in names:
        job["content"] = fingerprint(results)
    metrics = summarise_fully(results, [truth.subject for truth, _ in pairs])
    remarks += on_reading
    metrics |= {"resolution": "image", "remarks": remarks, "missing_predictions": absent, "job": job}
    title = ", ".join(filter(None, [epath.Path(names[1]).name, " and ".join(splits)]))
    rows = ((truth.name, truth.split, "", result) for (truth, _), result in zip(pairs, results, strict=True))
    scores = Scores(title, metrics, rows)
    if out:
        write_scores(absolute(out), scores, _page(scores, pairs, results, reader))
    return scores


def _check(
    predictions: Any, masks: Any, tolerance: float, missing: str, overrides: Mapping[str, Any]
) -> None:
    check_tolerance(tolerance)
    if missing not in _MISSING:
        raise UserError(f"`missing` cannot be {missing}. {suggest(str(missing), _MISSING)}")
    if others := [key for key in overrides if key not in _SETTINGS]:
        raise UserError(f"{others[0]} is not a setting for scoring masks. {suggest(others[0], _SETTINGS)}")
    for path in filter(is_path, (predictions, masks)):
        if not absolute(path).exists():
            raise UserError(f"{path} does not exist.")
    if is_path(masks) and absolute(masks).is_dir() and not is_path(predictions):
        raise UserError(
            f"Predictions in a list pair by position, and the folder {masks} has no order. Give its "
            "masks as a list too, or score the model with evaluate."
        )


def _one_each(items: Any, argument: str) -> Sequence[Any]:
    """An array's first axis counts its images, unless it is just one."""
    return [items] if is_one_image(items) else as_sequence(items, argument)


def _in_splits(
    truths: list[Truth], asked: str | Sequence[str] | None, masks: str
) -> tuple[list[Truth], list[str]]:
    present = {truth.split for truth in truths if truth.split}
    if not asked and not present & {"test", "val"}:
        return truths, []
    names = choose_split_names(asked, present, masks)
    return [truth for truth in truths if truth.split in names], names


def _pair_by_position(
    every: Sequence[Truth], truths: Sequence[Truth], predictions: Sequence[Any], splits: Sequence[str]
) -> list[Pair]:
    """The `predictions` are those of the chosen `truths`, or of `every` split."""
    predicted = every if len(predictions) == len(every) else truths
    if len(predictions) != len(predicted):
        within = f" in {' and '.join(splits)}" if splits else ""
        raise UserError(
            f"There are {len(predictions)} predictions for {len(truths)} masks{within}. Give one each."
        )
    chosen = [(index, truth) for index, truth in enumerate(predicted) if not splits or truth.split in splits]
    return [(truth, ListedMask(predictions[index], f"prediction {index}")) for index, truth in chosen]


def _pair_by_name(
    truths: Sequence[Truth], root: epath.Path, masks: str, if_missing: str
) -> tuple[list[Pair], list[str], list[str]]:
    """The pairs to score, remarks on what did not pair, and the names of the masks with no prediction."""
    if not root.is_dir() and len(truths) == 1:
        return [(truths[0], (root,))], [], []
    if not (found := masks_in(root) if root.is_dir() else [(root,)]):
        raise UserError(f"{root} holds no {KINDS} file. Subfolders are not searched.")
    predictions = Predictions(found)
    pairs: list[Pair] = [(truth, predictions.take(truth.aliases, str(truth.source))) for truth in truths]
    missing = [truth.name for truth, files in pairs if files is None]
    if len(missing) == len(pairs):
        raise UserError(
            f"No file in {root} is named after one in {masks}: there is {found[0][0].name} "
            f"and there is {truths[0].source.name}. Name each prediction after its image, or check `split`."
        )
    remarks = []
    if missing:
        some = ", ".join(missing[:5]) + (", …" if len(missing) > 5 else "")
        lacking = f"{len(missing)} of {len(pairs)} masks have no prediction ({some})"
        if if_missing == "refuse":
            raise UserError(
                f"{lacking} in {root}. Add them, or count them as empty with `missing=empty`, "
                "or leave them out with `missing=skip`."
            )
        remarks.append(f"{lacking}, and {'are left out' if if_missing == 'skip' else 'count as empty ones'}.")
    if predictions.left_over:
        remarks.append(
            f"Predictions left out, since they match none of these masks: {predictions.left_over}."
        )
    return [pair for pair in pairs if pair[1] or if_missing != "skip"], remarks, missing


def _page(scores: Scores, pairs: Sequence[Pair], results: Sequence[Score], reader: PairReader) -> str:
    gallery = {
        heading: [_gallery_item(pairs[index], results[index], reader) for index in row]
        for heading, row in cases_to_show(results).items()
    }
    title = " and ".join(scores["job"]["splits"]).capitalize() or "All masks"
    return score_page(Section(title, scores, draw_histograms(results), gallery))


def _gallery_item(pair: Pair, score: Score, reader: PairReader) -> GalleryItem:
    (prediction, mask, *_), truth, index = reader(pair), pair[0], score.fullest
    image = truth.picture(index) if truth.picture else Image.new("RGB", mask[index].shape[::-1], _BLANK)
    panels = draw_panels(thumbnail(image, THUMBNAIL_PIXELS), prediction[index], mask[index], {})
    if not truth.picture:
        del panels["Image"]
    return GalleryItem(truth.name + (f", slice {index}" if len(mask) > 1 else ""), "", score, panels)
