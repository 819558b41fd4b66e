"""The pretrained models that a model is built on, and proof that they have not changed."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from conversion import ConversionError, UnknownModelError, model_types
from conversion.checkpoint import describe
from conversion.pretrained import build_module, load_repository
from conversion.sources import ADAPTER_CONFIG, DownloadError, Repository, fetch
from medseg_jax.config.recipes import place_of
from medseg_jax.errors import UserError
from medseg_jax.models.saved import BaseReference, SavedModel
from medseg_jax.storage.hashes import fingerprint
from medseg_nn.masks import Tree, merge

RANDOM_TINY = "random-tiny"


@dataclasses.dataclass(frozen=True)
class PretrainedBase:
    """`params` are the pretrained model's, except for those that a saved model has changed."""

    module: nn.Module
    params: Tree
    repository: Repository
    reference: BaseReference


@dataclasses.dataclass(frozen=True)
class Slot:
    """The setting `model.<key>`, with the configurations that fit there.

    `published` has those of the paper's models by name, which can thus be measured offline.
    """

    key: str
    fits: tuple[type, ...]
    published: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def architecture(self, source: str) -> Any:
        """Its configuration, or None for random weights. No weights are downloaded."""
        if source == RANDOM_TINY:
            return None
        if source in self.published:
            return self.published[source]
        try:
            repository = self._fetch(source, weights=False)
        except UnknownModelError as error:
            raise self._misfit(source, error.model_type) from None
        # Where no type is stated, the shapes of the weights tell it.
        found = repository.config().get("model_type") or describe(repository)[1]["model_type"]
        if found not in model_types(*self.fits):
            raise self._misfit(source, found)
        return build_module(repository).config

    def load(self, source: str, saved: SavedModel | None) -> PretrainedBase | None:
        """None for random weights. With `saved`, it must be that model's base."""
        key = self.key
        # A model that trained on ready-made maps never met its CLIP, and so records nothing about it.
        if saved and key not in saved.description["bases"] and key not in saved.variables["params"]:
            saved = None
        expected = saved.description["bases"].get(key) if saved else None
        if source == RANDOM_TINY:
            require_same_base(key, source, None, saved)
            return None
        if expected and expected["source"] == source:
            repository = self._fetch(source, expected["revision"])
        else:
            self.architecture(source)
            repository = self._fetch(source)
        if expected and (repository.folder / ADAPTER_CONFIG).is_file():
            repository = _as_trained_on(repository, expected["sha256"])
        module, variables = load_repository(repository)
        record = {
            "source": source if repository.revision else str(repository.path),
            "revision": repository.revision,
            "sha256": digest_parameters(variables["params"]),
        }
        require_same_base(key, source, record["sha256"], saved)
        # Equal weights can come with other heads or windows, which no shape would reveal.
        for name, value in (saved.description["architecture"].get(key, {}) if saved else {}).items():
            if not np.array_equal(found := getattr(module.config, name, "none"), value):
                raise UserError(f"{source} has {name} {found}, but the model was trained with {value}.")
        changed = changed_in(saved, key, variables["params"])
        reference = refer_to(key, record, variables["params"], changed)
        return PretrainedBase(module, merge(variables["params"], changed), repository, reference)

    def _fetch(self, source: str, revision: str | None = None, *, weights: bool = True) -> Repository:
        if source == place_of(source):
            raise UserError(
                f"This model's model.{self.key} lay on its trainer's disk, and models hold no paths. "
                f"Say where those weights are with `model.{self.key}=FOLDER`."
            )
        try:
            return fetch(source, revision, weights=weights)
        except UnknownModelError:
            raise
        except DownloadError as error:
            raise UserError(
                f"{error.problem} On a machine that reaches the hub, run "
                f"`hf download {source} --local-dir FOLDER`, then give `model.{self.key}=FOLDER`."
            ) from error
        except ConversionError as error:
            raise UserError(f"{error} Point to it with `model.{self.key}=FOLDER`.") from error

    def _misfit(self, source: str, found: str) -> UserError:
        return UserError(
            f"model.{self.key} cannot be {source}, whose type is {found}. "
            f"These types fit there: {', '.join(model_types(*self.fits))}."
        )


def _as_trained_on(repository: Repository, digest: str) -> Repository:
    """A model may have been trained on the base alone, without the PEFT adapter that lies beside it."""
    plain = dataclasses.replace(repository, adapted=False)
    return plain if digest_parameters(load_repository(plain)[1]["params"]) == digest else repository


def require_same_base(key: str, source: str, digest: str | None, saved: SavedModel | None) -> None:
    expected = saved.description["bases"].get(key, {}) if saved else {}
    if saved and digest != expected.get("sha256"):
        raise UserError(
            f"{source} does not have the weights that {saved.folder} was trained on, which were those of "
            f"{expected.get('source', RANDOM_TINY)}. Give them with `model.{key}=...`."
        )


def changed_in(saved: SavedModel | None, key: str, params: Tree) -> Tree:
    """Those of a base's `params` for which `saved` has values of its own."""
    stored, paths = (
        flatten_dict(saved.variables["params"].get(key, {}) if saved else {}),
        flatten_dict(params),
    )
    return unflatten_dict({path: leaf for path, leaf in stored.items() if path in paths})


def refer_to(key: str, record: dict[str, Any], params: Tree, changed: Tree) -> BaseReference:
    paths = flatten_dict(params).keys() - flatten_dict(changed).keys()
    return BaseReference(record, {("params", key, *path) for path in paths})


def weights_digest(reference: BaseReference | None, params: Tree) -> str:
    """Identifies frozen `params` for a cache. Only those that no base supplies need hashing."""
    supplied = {path[2:] for path in reference.paths} if reference else set()
    own = {path: leaf for path, leaf in flatten_dict(params).items() if path not in supplied}
    return fingerprint(reference and reference.record["sha256"], digest_parameters(unflatten_dict(own)))


def digest_parameters(params: Tree) -> str:
    """A hash of the values, whatever file format they came in. Saved models rely on this exact recipe."""
    digest = hashlib.sha256()
    for path, leaf in sorted(flatten_dict(params, sep="/").items()):
        digest.update(f"{path}{leaf.shape}".encode())
        digest.update(np.ascontiguousarray(leaf, "<f4").data)
    return digest.hexdigest()
