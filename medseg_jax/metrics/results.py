"""What `evaluate` and `score` return, and the files that they write."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from medseg_jax.errors import UserError
from medseg_jax.metrics.scores import Score
from medseg_jax.storage.files import PathLike, absolute, write_csv, write_json

METRICS, PER_IMAGE, REPORT = "metrics.json", "per_image.csv", "report.html"
_COLUMNS = (
    *("name", "split", "prompt", "dice", "iou", "hd95", "nsd", "distance_unit"),
    *("overlap_pixels", "predicted_pixels", "true_pixels"),
)


class Scores(dict[str, Any]):
    """What `metrics.json` holds. docs/metrics.md defines the keys.

    Attributes:
        title: What was scored.
        per_image: The rows of `per_image.csv`, as dictionaries.
        folder: Where the files were written, if they were.
    """

    def __init__(
        self, title: str, metrics: Mapping[str, Any], rows: Iterable[tuple[str, str | None, str, Score]]
    ) -> None:
        """A row has a name, a split, a prompt and its score."""
        super().__init__(json.loads(json.dumps(metrics, default=str)))  # Equal to the file, tuples and all.
        cells = (
            (*texts, s.dice, s.iou, s.hd95, s.nsd, s.unit, s.both, s.predicted, s.true) for *texts, s in rows
        )
        self.title, self.per_image = title, [dict(zip(_COLUMNS, row, strict=True)) for row in cells]
        self.folder: epath.Path | None = None
        self.section: Any = None  # What the report shows, once one is written.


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
        raise UserError(f"{out} is a file. Give a folder as `out`.")
    if earlier_job(folder) is None:
        raise UserError(
            f"{out} has a report or scores that are not from `medseg eval` or `medseg score`. "
            "Choose another `out`."
        )


def write_scores(folder: epath.Path, scores: Scores) -> None:
    write_json(folder / METRICS, scores)
    write_csv(folder / PER_IMAGE, _COLUMNS, (list(row.values()) for row in scores.per_image))
    scores.folder = folder
