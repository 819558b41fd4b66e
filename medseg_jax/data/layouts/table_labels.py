"""A table's column `label`, which may name each row's part of its mask, or be a diagnosis."""

import collections
import functools
import re
from collections.abc import Sequence

from PIL import ImageColor

from medseg_jax.data.case import Case
from medseg_jax.data.formats.masks import read_mask
from medseg_jax.data.formats.tables import TableRow
from medseg_jax.data.options import Options
from medseg_jax.errors import UserError
from medseg_jax.runtime.threads import attempt

_MASKS_PER_LABEL = 8


def with_labels(cases: Sequence[Case], rows: Sequence[TableRow], options: Options) -> list[Case]:
    """A heading such as `mask_value` leaves no doubt. Under `label`, the masks decide."""
    declared = any("value" in row.cells for row in rows)
    cells = [row.cells.get("value" if declared else "label", "") for row in rows]
    labels = list(map(functools.cache(_as_label), cells))
    for row, cell, label in zip(rows, cells, labels, strict=True):
        if cell and not label:
            if declared:
                raise UserError(f"{row.where}: {cell!r} is no mask value. Write a number or a colour.")
            return list(cases)
    if not any(labels):
        return list(cases)

    labelled = [case.but(label=label) for case, label in zip(cases, labels, strict=True)]
    if declared or _share_masks(labelled):
        if options.label and set(labels) - {options.label, None}:
            raise UserError(
                f"{rows[0].where} and those below give their own labels. Leave `data.label` unset."
            )
        return [case.but(label=case.label or options.label) for case in labelled]
    if options.label or not _masks_hold_labels(labelled):
        return list(cases)
    return [case.but(label=None) if case.label == "0" else case for case in labelled]


def _as_label(cell: str) -> str | None:
    parts = [re.sub(r"^0*(\d+)(\.0+)?$", r"\1", part.strip().lower()) for part in re.split("[,;+]", cell)]
    are_labels = all(re.fullmatch(r"[0-9]{1,9}|#[0-9a-f]{6}", p) or p in ImageColor.colormap for p in parts)
    return ",".join(parts) if are_labels else None


def _share_masks(cases: Sequence[Case]) -> bool:
    """Whether one image's mask has rows with different labels. A diagnosis would be the same for all."""
    first: dict[tuple[object, ...], str] = {}
    return any(
        first.setdefault((case.image, case.masks), case.label) != case.label for case in cases if case.label
    )


def _masks_hold_labels(cases: Sequence[Case]) -> bool:
    """Whether each label is in a mask of its rows, and they are needed to read the masks."""
    by_label = collections.defaultdict(list)
    for case in cases:
        if case.label not in (None, "0"):
            by_label[case.label].append(case)
    has_several = False
    for label, own in by_label.items():
        for case in own[:: len(own) // _MASKS_PER_LABEL + 1]:
            mask = attempt(functools.partial(read_mask, case.masks[0], label))
            if not isinstance(mask, UserError) and mask.any():
                has_several |= isinstance(attempt(functools.partial(read_mask, case.masks[0])), UserError)
                break
        else:
            return False
    if not has_several:
        return len(by_label) > 1
    # A class 0, or one prompt with several labels, is likelier a grade. Such masks then ask for `data.label`.
    asked = {(case.prompts, case.label) for case in cases if case.label}
    return len(dict(asked)) == len(asked) and all(label != "0" for _, label in asked)
