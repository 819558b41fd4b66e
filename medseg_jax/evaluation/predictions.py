"""Any tool's predictions, which may be masks of the one target, maps of labels or probabilities.

A file cannot always tell which. It is read as it looks, and again if all the files together say otherwise.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Bool, Int

from medseg_jax.data.formats.labels import (
    BACKGROUND,
    VISIBLE,
    WHITE,
    distinct,
    is_colour,
    parse_labels,
    written,
)
from medseg_jax.data.formats.mask_layers import Layer
from medseg_jax.data.formats.masks import (
    Labels,
    border_share,
    is_named,
    several_labels,
    where,
    with_exact_labels,
)
from medseg_jax.data.formats.soft_edges import NOISE, harden, is_soft, leeway_of
from medseg_jax.data.label_rules import ON, differing_labels
from medseg_jax.errors import UserError
from medseg_jax.storage.seals import origin_of

_KEY = "prediction_label"
Correction = Literal["probabilities", "empty"]


class Reading(NamedTuple):
    """How one file was read. It has `labels` unless it is clear, and `doubt` is why it cannot be a mask."""

    path: epath.Path
    encoding: tuple[int, bool]
    is_probability: bool = False
    labels: Labels | None = None
    doubt: str | None = None
    peak: int = WHITE


def read_prediction(
    layer: Layer, label: str | None, ignore: str | None, is_own_label: bool, correction: Correction | None
) -> tuple[Bool[np.ndarray, "*slices h w"], Reading]:
    """`label` is the masks', unless `is_own_label` says that it was given for the predictions."""
    values, wanted = layer.values, parse_labels(label, _KEY if is_own_label else "data.label")
    reading = Reading(layer.path, (layer.full_scale, layer.lossy), layer.is_cut)
    if correction == "empty":
        return np.zeros(values.shape, bool), reading
    if layer.is_final or layer.is_cut:
        return values != BACKGROUND, reading
    found = distinct(values)
    if correction or _is_probability(layer, found, wanted):
        return values > layer.full_scale // 2, reading._replace(is_probability=True, peak=int(found[-1]))
    layer, labels = with_exact_labels(layer, frozenset(e for e in wanted if e >= VISIBLE or not layer.lossy))
    held = [each for each in labels if each != BACKGROUND]
    if len(held) > 1:
        held = [each for each in held if not is_named(layer, each, parse_labels(ignore, "data.ignore"))]
    # `predict` writes masks of the one target. Where black is the masks' target, a black border shows one.
    is_on_black = BACKGROUND in wanted and not is_own_label and border_share(values == BACKGROUND) > 0.5
    if len(held) <= 1 and ON.issuperset(held) and (is_on_black or origin_of(layer.path)):
        return where(layer.values, held), reading
    chosen, doubt = [each for each in labels if is_named(layer, each, wanted)], None
    if len(held) > 1:
        doubt = str(several_labels(layer, held, _KEY))
    elif len(labels) == 1 and is_colour(labels[0]):
        doubt = f"{layer.path} is {written(labels)} throughout. Name the target's colour with `{_KEY}=...`."
    others = frozenset().union(*(layer.names_of(each) for each in held if each not in chosen))
    only = max(layer.names_of(held[0])) if len(held) == 1 else None
    mask = where(layer.values, chosen or ([] if doubt else held))
    border, leeway = float(BACKGROUND not in labels), leeway_of(mask) if layer.lossy else 0
    facts = Labels(layer.path, label, ignore, bool(chosen), others, only, border, leeway)
    return mask, reading._replace(labels=facts, doubt=doubt, peak=int(found[-1]))


def _is_probability(layer: Layer, found: Int[np.ndarray, "n"], wanted: frozenset[int]) -> bool:
    if is_colour(int(found[-1])) or layer.aliases or found[0] < 0:
        return False
    if not (layer.lossy or is_soft(layer.values, found, len(wanted) or 1)):
        # A sigmoid never quite reaches 0.
        return bool(0 < found[0] < layer.full_scale / 8 < found[-1]) and wanted.isdisjoint(found.tolist())
    if not (greys := [each for each in wanted if VISIBLE <= each <= WHITE]):
        return True
    # Greys that were saved as JPEG or resized are still labels.
    middles = [each for each in distinct(harden(layer.values, found, ())[0]).tolist() if 0 < each < WHITE]
    return not any(layer.lossy or abs(each - grey) <= NOISE * WHITE for each in middles for grey in greys)


def settle(
    readings: Sequence[Reading], truths: Sequence[Labels], is_own_label: bool
) -> tuple[Mapping[epath.Path, Correction], list[str]]:
    """The files to read otherwise, and remarks on how the predictions were read."""
    graded = [each for each in readings if each.is_probability]
    if graded and all(each.encoding[1] for each in graded) and 0 < max(g.peak for g in graded) < VISIBLE:
        raise UserError(f"{graded[0].path} has labels too dark to tell from JPEG noise. Save them as PNG.")
    encodings = {each.encoding for each in graded}
    # Among probability maps, a faint one is no map of labels.
    corrections: dict[epath.Path, Correction] = {
        each.path: "probabilities"
        for each in readings
        if each.labels and each.encoding in encodings and each.peak and not is_colour(each.peak)
    }
    rest = [(each, each.labels) for each in readings if each.labels and each.path not in corrections]
    _require_one_label([(each, labels) for each, labels in rest if labels.label is None], truths)

    found = {labels.label for _, labels in rest if labels.has_target}
    classes = frozenset().union(*(labels.others for labels in truths))
    lacking = [labels for _, labels in rest if labels.label and labels.others and not labels.has_target]
    for labels in lacking:
        if not _is_mask_of_the_target(labels, classes, labels.label in found, is_own_label):
            corrections[labels.path] = "empty"
    remarks = []
    if absent := next((labels for labels in lacking if labels.label not in found), None):
        remarks.append(
            f"No prediction has the label {absent.label}. They hold {written(absent.others)}, which counts "
            f"as another label unless `{_KEY}` names it."
            if absent.path in corrections
            else f"No prediction has the label {absent.label}, so each one's only label counts."
        )
    return corrections, remarks


def _require_one_label(unnamed: Sequence[tuple[Reading, Labels]], truths: Sequence[Labels]) -> None:
    known = {labels.only for labels in truths}
    for reading, labels in unnamed:
        if reading.doubt:
            raise UserError(reading.doubt)
        lowest = 2 if labels.border else VISIBLE  # A map with no 0 at all is likelier a sigmoid's floor.
        if labels.only and lowest <= labels.only <= reading.encoding[0] // 2 and labels.only not in known:
            raise UserError(
                f"In {labels.path}, {labels.only} may be a label or a probability below a half. For a label, "
                f"set `{_KEY}={labels.only}`. Otherwise threshold the predictions first."
            )
    single = [labels for _, labels in unnamed if labels.only]
    # They may differ as the masks' own do, which the masks' prompts allowed.
    if not known.issuperset(labels.only for labels in single):
        for problem in differing_labels(single, _KEY):
            raise UserError(problem)


def _is_mask_of_the_target(labels: Labels, classes: frozenset[int], in_others: bool, is_own: bool) -> bool:
    """For a file that lacks the label. `classes` are the masks' other labels."""
    is_numbered = max(parse_labels(labels.label)) < VISIBLE
    is_white = labels.only in ON - {1}
    if is_white and (is_numbered or not (is_own or labels.only in classes)):
        return True
    if in_others or is_own or (not is_white and labels.others & classes):
        return False
    if labels.only == 1 and not is_numbered:
        return True
    own = written([labels.only] if labels.only else labels.others)
    raise UserError(
        f"No prediction has the masks' label, {labels.label}, and {labels.path} has {own}. If that is the "
        f"target, set `{_KEY}={own}`. If the target was never predicted, set `{_KEY}={labels.label}`."
    )
