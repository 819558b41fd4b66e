"""Pretrained encoders as Flax modules with their variables."""

import os
from collections.abc import Mapping
from typing import Any

import flax.linen as nn

from conversion.checkpoint import describe, open_checkpoint
from conversion.sources import Repository, fetch


def load_pretrained(
    source: str | os.PathLike[str],
    revision: str | None = None,
    settings: Mapping[str, Any] | None = None,
    prefix: str | None = None,
) -> tuple[nn.Module, dict[str, Any]]:
    """The module and variables of a model, given its hub name, its folder or its weights file.

    Parameters are float32 NumPy arrays. Every one is filled from the file, and every tensor in the file
    is used, except for task heads, SAM's own decoder and constant buffers; otherwise this raises
    `ConversionError`. `settings` has what shapes cannot tell of a file without a `config.json`, and
    `prefix` chooses an encoder inside a larger model.
    """
    return load_repository(fetch(source, revision, part=bool(prefix)), settings, prefix)


def build_module(repository: Repository) -> nn.Module:
    return describe(repository)[0]


def load_repository(
    repository: Repository, settings: Mapping[str, Any] | None = None, prefix: str | None = None
) -> tuple[nn.Module, dict[str, Any]]:
    checkpoint = open_checkpoint(repository, settings, prefix)
    return checkpoint.module, {"params": checkpoint.params()}
