"""What `evaluate` and `score` return, and the files that they write."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from conversion.json_files import as_json
from medseg_jax.config.recipes import place_of
from medseg_jax.errors import UserError
from medseg_jax.metrics.scores import Score
from medseg_jax.storage.files import PathLike, absolute, as_csv
from medseg_jax.storage.seals import Origin, objection, remove_result, require_replaceable, write_result

_FILES = METRICS, PER_IMAGE, REPORT = "metrics.json", "per_image.csv", "report.html"
_ROOTS = ("/", "~/", "./", "../", "gs://", "s3://")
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
        super().__init__(_as_stored(metrics))
        if "job" in self:
            self["job"] = without_paths_in(self["job"])
        cells = (
            (*texts, s.dice, s.iou, s.hd95, s.nsd, s.unit, s.both, s.predicted, s.true) for *texts, s in rows
        )
        self.title, self.per_image = title, [dict(zip(_COLUMNS, row, strict=True)) for row in cells]
        self.folder: epath.Path | None = None
        self.section: Any = None  # What the report shows, once one is written.


def without_paths_in(value: Any, key: str = "") -> Any:
    """Results get passed on, and a path can name a ward or a patient."""
    if isinstance(value, Mapping):
        return {key: without_paths_in(each, key) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(without_paths_in, value))
    if isinstance(value, str) and ("/" in value or key == "path" or key.startswith("model.")):
        return place_of(value) if value.startswith(_ROOTS) or os.path.exists(value) else value
    return value


def is_free_for(folder: epath.Path, job: Mapping[str, Any]) -> bool:
    return not folder.is_file() and not any(objection(folder / name, *_origins(job)) for name in _FILES)


def refuse_others_files(out: PathLike, job: Mapping[str, Any] | None = None) -> None:
    """Before the `job` is known, it refuses what no job may replace."""
    if absolute(out).is_file():
        raise UserError(f"{out} is a file. Give a folder as `out`.")
    for name in _FILES:
        require_replaceable(absolute(out) / name, *(_origins(job) if job else ()))


def write_scores(folder: epath.Path, scores: Scores, report: str) -> None:
    """The earlier files go first, so that none stays beside newer ones if this is cut short."""
    origins = _origins(scores["job"])
    refuse_others_files(folder, scores["job"])
    for name in _FILES:
        remove_result(folder / name, *origins)
    table = as_csv(_COLUMNS, (list(row.values()) for row in scores.per_image))
    for name, content in {PER_IMAGE: table, REPORT: report.encode(), METRICS: as_json(scores)}.items():
        write_result(folder / name, content, origins[0])
    scores.folder = folder


def _origins(job: Mapping[str, Any]) -> list[Origin]:
    """Its own, and that of the same job without controls, whose figures it repeats."""
    plain = without_paths_in(_as_stored(job))
    if plain.get("weights"):  # They tell the model, wherever it lies now.
        del plain["model"]
    variants = [plain, plain | {"controls": False}] if plain.get("controls") else [plain]
    return [Origin.of(json.dumps(each, sort_keys=True)) for each in variants]


def _as_stored(content: Mapping[str, Any]) -> dict[str, Any]:
    """Equal to the file, tuples and all."""
    return json.loads(json.dumps(content, default=str))
