"""The pretrained models that a model is built on, and proof that they have not changed."""

import dataclasses
import hashlib
from typing import Any

import flax.linen as nn
import numpy as np
from flax.traverse_util import flatten_dict

from conversion import ConversionError
from conversion.pretrained import load_repository
from conversion.sources import DownloadError, Repository, fetch
from medseg_jax.errors import UserError
from medseg_jax.saved_model import SavedModel
from medseg_nn.masks import Tree

RANDOM_TINY = "random-tiny"


@dataclasses.dataclass(frozen=True)
class Base:
    module: nn.Module
    params: Tree
    repository: Repository
    record: dict[str, Any]


def fetch_base(key: str, source: str, revision: str | None = None, *, weights: bool = True) -> Repository:
    """The files of the model that the setting `model.<key>` names."""
    try:
        return fetch(source, revision, weights=weights)
    except DownloadError as error:
        raise UserError(
            f"{error.problem} On a machine that reaches the hub, run "
            f"`hf download {source} --local-dir FOLDER`, then add --set model.{key}=FOLDER."
        ) from error
    except ConversionError as error:
        raise UserError(f"{error} Point to it with --set model.{key}=FOLDER.") from error


def load_base(key: str, source: str, saved: SavedModel | None) -> Base | None:
    """The base for `model.<key>`, or None for random weights. With `saved`, it must be that model's base."""
    # A model that trained on ready-made maps never met its CLIP, and so records nothing about it.
    if saved and key not in saved.description["bases"] and key not in saved.variables["params"]:
        saved = None
    expected = saved.description["bases"].get(key) if saved else None
    base = None
    if source != RANDOM_TINY:
        same_name = expected is not None and expected["source"] == source
        repository = fetch_base(key, source, expected["revision"] if expected and same_name else None)
        module, variables = load_repository(repository)
        record = {
            "source": source if repository.revision else str(repository.path),
            "revision": repository.revision,
            "sha256": digest_parameters(variables["params"]),
        }
        base = Base(module, variables["params"], repository, record)
    if saved and (base and base.record["sha256"]) != (expected and expected["sha256"]):
        original = expected["source"] if expected else RANDOM_TINY
        raise UserError(
            f"{source} does not have the weights that {saved.folder} was trained on, which were those of "
            f"{original}. Give them with --set model.{key}=..."
        )
    # Equal weights can come with other heads or windows, which no shape would reveal.
    recorded = saved.description["architecture"].get(key, {}) if saved and base else {}
    for name, value in recorded.items():
        if base and not np.array_equal(found := getattr(base.module.config, name), value):
            raise UserError(f"{source} has {name} {found}, but the model was trained with {value}.")
    return base


def digest_parameters(params: Tree) -> str:
    """A hash of the values, whatever file format they came in. Saved models rely on this exact recipe."""
    digest = hashlib.sha256()
    for path, leaf in sorted(flatten_dict(params, sep="/").items()):
        digest.update(f"{path}{leaf.shape}".encode())
        digest.update(np.ascontiguousarray(leaf, "<f4").data)
    return digest.hexdigest()
