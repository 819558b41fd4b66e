"""What tells one evaluation from another, and where its results go."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from medseg_jax.data.store import Example
from medseg_jax.metrics.results import is_free_for
from medseg_jax.storage.hashes import fingerprint


def content_digest(examples: Sequence[Example]) -> str:
    """Of the data as it is scored, wherever it lies."""

    def essence(example: Example) -> tuple[object, ...]:
        case, digests = example.case, (example.image_digest, example.truth_digest)
        return *digests, case.name, case.prompts, case.patient, case.window, case.ignore

    return fingerprint(list(map(essence, examples)))


def default_folder(model: epath.Path, job: Mapping[str, Any]) -> epath.Path:
    """Never inside the model's folder, which gets passed on: the report shows images."""
    run, parts = model.parent, [epath.Path(job["data"]).stem, *job["splits"]]
    if (run / "run.json").exists():
        parent, parts = run / "eval", parts if model.name == "model" else [*parts, model.name]
    else:
        parent = run / f"{model.name}-eval"
    folders = (parent / "-".join([*parts, *([str(n)] if n > 1 else [])]) for n in itertools.count(1))
    return next(folder for folder in folders if is_free_for(folder, job))
