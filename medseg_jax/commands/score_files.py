"""What `eval` and `score` share: the choice of splits, and the files that they write."""

import contextlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from medseg_jax.data.case import SPLITS
from medseg_jax.errors import UserError, suggest
from medseg_jax.files import PathLike, absolute, write_csv, write_json
from medseg_jax.metrics import Score
from medseg_jax.report.section import Section

METRICS, PER_IMAGE, REPORT = "metrics.json", "per_image.csv", "report.html"
_COLUMNS = (
    *("name", "split", "prompt", "dice", "iou", "hd95", "nsd", "distance_unit"),
    *("overlap_pixels", "predicted_pixels", "true_pixels"),
)


def choose_splits(asked: Sequence[str], present: Collection[str], data: PathLike) -> list[str]:
    """Those `asked` for, or else test, or else val."""
    names = list(asked) or ["test" if "test" in present else "val"]
    for name in names:
        if name not in SPLITS:
            raise UserError(f"--split {name} is not a split. {suggest(name, SPLITS)}")
        if name not in present:
            others = ", ".join(other for other in SPLITS if other in present)
            remedy = f"Choose with --split among: {others}." if others else "Leave --split out."
            raise UserError(f"{data} has no {name} images. {remedy}")
    return names


def earlier_job(folder: epath.Path) -> Mapping[str, Any] | None:
    """The job whose results are in `folder`: empty if there are none, and None if they are not ours."""
    if not any((folder / name).exists() for name in (METRICS, PER_IMAGE, REPORT)):
        return {}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads((folder / METRICS).read_bytes())
        return content["job"] if "dice_pooled" in content else None
    return None


def refuse_others_files(out: PathLike) -> None:
    folder = absolute(out)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{out} is a file. Give a folder as --out.")
    if earlier_job(folder) is None:
        raise UserError(
            f"{out} has a report or scores that are not from `medseg eval` or `medseg score`. "
            "Choose another --out."
        )


def write_scores(
    folder: epath.Path,
    section: Section,
    rows: Iterable[tuple[str, str | None, str, Score]],
    extras: Mapping[str, Any],
) -> None:
    """A row has a name, a split, a prompt and its score. `extras` must have the `job`."""
    controls = {"controls": section.controls} if section.controls else {}
    write_json(folder / METRICS, {**section.metrics, **controls, "remarks": section.remarks, **extras})
    cells = (
        (*texts, s.dice, s.iou, s.hd95, s.nsd, s.unit, s.both, s.predicted, s.true) for *texts, s in rows
    )
    write_csv(folder / PER_IMAGE, _COLUMNS, cells)
