"""A trained model as it is stored: what it holds itself, and what its bases supply."""

import dataclasses
import types
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from medseg_jax.config.settings import Recipe
from medseg_nn.masks import Tree, merge

DESCRIPTION, TOKENIZER = "model.json", "tokenizer.json"
# Begins the source of a base that lies in the model's own folder, and moves with it.
INSIDE = "./"
Path = tuple[str, ...]
_NONE: Mapping[str, Any] = types.MappingProxyType({})


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """`seen` has the digests of the images that it was trained and validated on, by split.

    `digest` is the SHA-256 of its weights file. The first format had no checksums to vouch for its files.
    """

    folder: epath.Path
    recipe: Recipe
    description: dict[str, Any]
    seen: dict[str, list[str]]
    variables: Tree
    digest: str
    tokenizer: bytes | None
    has_checksums: bool


class BaseReference(NamedTuple):
    """`record` identifies a pretrained model. `paths` are the variables that still have its values."""

    record: dict[str, Any]
    paths: Set[Path]


class Provenance(NamedTuple):
    """`frozen_encoders` has the parameters of parts that run outside `apply`, and `files` further texts."""

    preprocessing: Mapping[str, Any]
    architecture: Mapping[str, Any] = _NONE
    bases: Mapping[str, BaseReference] = _NONE
    frozen_encoders: Tree = _NONE
    files: Mapping[str, str] = _NONE

    def description(self) -> dict[str, Any]:
        records = {key: base.record for key, base in self.bases.items()}
        return {
            "architecture": dict(self.architecture),
            "preprocessing": self.preprocessing,
            "bases": records,
        }

    def base_hashes(self) -> dict[str, str]:
        return {key: base.record["sha256"] for key, base in self.bases.items()}

    def whole(self, variables: Tree) -> dict[str, Any]:
        return {"batch_stats": {}} | merge(variables, {"params": dict(self.frozen_encoders)})

    def to_store(self, variables: Tree, changed: Tree) -> Tree:
        """All that no base supplies: of the model's `variables`, and whatever has `changed` since."""
        supplied = {path for base in self.bases.values() for path in base.paths}
        own = {
            path: leaf for path, leaf in flatten_dict(self.whole(variables)).items() if path not in supplied
        }
        return merge(unflatten_dict(own), changed)


def first_not_finite(tensors: Mapping[str, Any]) -> str | None:
    """The name of one that holds a NaN or an infinity."""
    return next((name for name, tensor in tensors.items() if not np.isfinite(tensor).all()), None)
