"""A pretrained model's files, matched to an architecture but not yet read."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
from flax.traverse_util import unflatten_dict

from conversion.configuration import configured_module, family_of, infer_config, parameter_shapes
from conversion.errors import ConversionError
from conversion.families import FAMILIES
from conversion.json_files import read_json
from conversion.name_table import FlaxNames, NameTable, summarise
from conversion.recognition import recognise
from conversion.sources import CONVERTED_DESCRIPTION, CONVERTED_WEIGHTS, Repository
from conversion.tensor_files import Tensors, open_tensors
from medseg_nn.masks import Tree

CONVERTED_VERSION, CONVERTED_LAYOUT = 1, "Flax"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`config` has a `config.json`'s settings, `tensors` the file's, and `shapes` the module's parameters."""

    repository: Repository
    config: dict[str, Any]
    layout: str
    tensors: Tensors
    module: nn.Module
    shapes: Tree

    @property
    def names(self) -> NameTable:
        if self.layout == CONVERTED_LAYOUT:
            return FlaxNames(())
        return FAMILIES[self.config["model_type"]].layouts[self.layout]

    def stream(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each parameter with its path."""
        return self.names.stream(self.tensors, self.shapes, str(self.repository.weights()))

    def params(self) -> dict[str, Any]:
        return unflatten_dict(dict(self.stream()), sep="/")


def open_checkpoint(repository: Repository, settings: Mapping[str, Any] | None = None) -> Checkpoint:
    """`settings` has what shapes cannot tell of a file that comes without a configuration."""
    weights, config = repository.weights(), repository.config()
    tensors, described_by = open_tensors(weights), repository.config_file()
    if "model_type" in config and described_by:
        if settings:
            raise ConversionError(
                f"{next(iter(settings))} cannot be set: {described_by} describes this model."
            )
        layout, tensors = _stated_layout(config, described_by, tensors, weights)
    elif found := recognise(tensors):
        config, described_by = infer_config(found, config, settings or {}, weights), weights
        layout, tensors = found.layout, found.tensors
    else:
        raise ConversionError(
            f"{weights} holds none of the models that load ({', '.join(FAMILIES)}). "
            f"It has {summarise('unknown', list(tensors)) if tensors else 'no tensors'}."
        )
    module = configured_module(config, described_by)
    return Checkpoint(
        repository, config, layout, tensors, module, parameter_shapes(config, module, described_by)
    )


def describe(repository: Repository) -> tuple[nn.Module, dict[str, Any]]:
    """The module and its settings. Where these are stated, the weights need not be there."""
    config, file = repository.config(), repository.config_file()
    if "model_type" in config and file:
        return configured_module(config, file), config
    checkpoint = open_checkpoint(repository)
    return checkpoint.module, checkpoint.config


def _stated_layout(
    config: Mapping[str, Any], file: Path, tensors: Tensors, weights: Path
) -> tuple[str, Tensors]:
    family, model_type = family_of(config, file), config["model_type"]
    if weights.name == CONVERTED_WEIGHTS:
        read_json(weights.with_name(CONVERTED_DESCRIPTION), CONVERTED_VERSION)
        return CONVERTED_LAYOUT, tensors
    if (found := recognise(tensors, model_type)) is None:
        # Filling the module then says which tensors are missing and which are strange.
        return next(iter(family.layouts)), tensors
    if found.model_type != model_type:
        raise ConversionError(
            f"{weights} holds a {found.model_type} model, but {file} describes a {model_type} model. "
            "Give each a folder of its own."
        )
    return found.layout, found.tensors
