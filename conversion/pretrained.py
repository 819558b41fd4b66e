"""Pretrained encoders as Flax modules with their variables."""

import os
import re
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
from flax.traverse_util import flatten_dict

from conversion.errors import ConversionError
from conversion.families import FAMILIES
from conversion.sources import Repository, fetch
from conversion.tensor_files import read_tensors


def load_pretrained(
    source: str | os.PathLike[str], revision: str | None = None
) -> tuple[nn.Module, dict[str, Any]]:
    """The module and variables of a Hugging Face model, given its hub name or folder.

    Parameters are float32 NumPy arrays. Every one is filled from the file, and every tensor in the file
    is used, except for task heads, SAM's own decoder and constant buffers;
    otherwise this raises `ConversionError`.
    """
    return load_repository(fetch(source, revision))


def build_module(repository: Repository) -> nn.Module:
    """The module that a repository's configuration describes."""
    config, file = repository.config(), repository.config_file()
    family = FAMILIES.get(config.get("model_type", ""))
    if family is None:
        raise ConversionError(
            f"{file} has the model_type {config.get('model_type')!r}. These load: {', '.join(FAMILIES)}."
        )
    settings = flatten_dict(config, sep=".")
    for key, supported in family.assumed.items():
        if settings.get(key, supported) != supported:
            raise ConversionError(f"{file} sets {key} to {settings[key]!r}; only {supported!r} is supported.")
    try:
        return family.build(config)
    except KeyError as error:
        raise ConversionError(f"{file} lacks the setting {error}.") from error
    except ConversionError as error:
        raise ConversionError(f"{file} {error}") from None


def load_repository(repository: Repository) -> tuple[nn.Module, dict[str, Any]]:
    module, weights = build_module(repository), repository.weights()
    model_type = repository.config()["model_type"]
    family = FAMILIES[model_type]

    shapes = family.parameter_shapes(module)
    return module, {"params": family.names.to_flax(_plain_tensors(weights, model_type), shapes, str(weights))}


def _plain_tensors(weights: Path, model_type: str) -> dict[str, np.ndarray]:
    stored = read_tensors(weights)
    tensors = {_plain_name(name, model_type): tensor for name, tensor in stored.items()}
    if len(tensors) < len(stored):
        raise ConversionError(f"{weights} holds some tensors twice, under different spellings of one name.")
    return tensors


def _plain_name(name: str, model_type: str) -> str:
    """Without the prefix that a task head brings, and with old BERT files' `gamma` and `beta` renamed."""
    name = name.removeprefix(f"{model_type}.")
    return re.sub(
        r"LayerNorm\.beta$", "LayerNorm.bias", re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", name)
    )
