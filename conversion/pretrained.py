"""Pretrained encoders as Flax modules with their variables."""

import os
import re
from typing import Any

import flax.linen as nn
import jax

from conversion.errors import ConversionError
from conversion.families import FAMILIES
from conversion.sources import Repository, fetch
from conversion.tensor_files import read_tensors


def load_pretrained(
    source: str | os.PathLike[str], revision: str | None = None
) -> tuple[nn.Module, dict[str, Any]]:
    """The module and variables of a Hugging Face model, given its hub name or folder.

    Parameters are float32 NumPy arrays. Every one is filled from the file, and every tensor in the file
    is used, except for task heads and constant buffers; otherwise this raises `ConversionError`.
    """
    return load_repository(fetch(source, revision))


def build_module(repository: Repository) -> nn.Module:
    """The module that a repository's `config.json` describes."""
    config, file = repository.config(), repository.folder / "config.json"
    family = FAMILIES.get(config.get("model_type", ""))
    if family is None:
        raise ConversionError(
            f"{file} has the model_type {config.get('model_type')!r}. These load: {', '.join(FAMILIES)}."
        )
    for key, supported in family.assumed.items():
        if config.get(key, supported) != supported:
            raise ConversionError(f"{file} sets {key} to {config[key]!r}; only {supported!r} is supported.")
    try:
        return family.build(config)
    except KeyError as error:
        raise ConversionError(f"{file} lacks the setting {error}.") from error


def load_repository(repository: Repository) -> tuple[nn.Module, dict[str, Any]]:
    module, weights = build_module(repository), repository.weights()
    model_type = repository.config()["model_type"]
    family = FAMILIES[model_type]

    stored = read_tensors(weights)
    tensors = {_plain_name(name, model_type): tensor for name, tensor in stored.items()}
    if len(tensors) < len(stored):
        raise ConversionError(f"{weights} holds some tensors twice, under different spellings of one name.")
    shapes = jax.eval_shape(module.init, jax.random.key(0), family.example)["params"]
    return module, {"params": family.names.to_flax(tensors, shapes, str(weights))}


def _plain_name(name: str, model_type: str) -> str:
    """Without the prefix that a task head brings, and with old BERT files' `gamma` and `beta` renamed."""
    name = name.removeprefix(f"{model_type}.")
    return re.sub(
        r"LayerNorm\.beta$", "LayerNorm.bias", re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", name)
    )
