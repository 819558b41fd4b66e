"""Checkpoints in the format of Simple-ViLMedSAM's authors, as models of ours."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from conversion import read_authors_checkpoint
from medseg_jax.config.recipes import READING_DATA, override, refuse_unused
from medseg_jax.errors import UserError
from medseg_jax.models.bases import RANDOM_TINY
from medseg_jax.models.model import Model
from medseg_jax.models.registry import load_recipe, plain_machine
from medseg_jax.models.vilmedsam.architecture import SAM, SAM_NAMES
from medseg_jax.models.vilmedsam.model import ViLMedSAMModel
from medseg_nn.masks import Tree
from vilmedsam_jax import DecoderConfig

_USED_KEYS = ("model.*", *READING_DATA, "seed", "train.batch_size", "train.micro_batch_size")


def from_authors_checkpoint(path: Path, overrides: Mapping[str, Any]) -> tuple[Model, Tree]:
    """The model that the authors' files describe, and their trained variables. No CLIP is loaded."""
    recipe, named = load_recipe("vilmedsam", overrides), overrides.get("model.sam")
    refuse_unused(overrides, _USED_KEYS, "a model that is trained already")
    config, trained = read_authors_checkpoint(path, SAM.architecture(named) if named else None)
    found = {
        "rank": config.rank,
        "image_size": config.image_size,
        "preprocessing": "authors",
        "prompter": True,
        "decoder": True,
    }
    if fixed := [key for key in found if f"model.{key}" in overrides]:
        raise UserError(f"model.{fixed[0]} is fixed by {path}, and cannot be set.")
    if named == RANDOM_TINY or config.decoder != DecoderConfig():
        raise UserError(f"{path} needs a pretrained SAM, and a decoder of the published size.")
    found["sam"] = named or SAM_NAMES[config.sam]
    recipe = override(recipe, {f"model.{key}": value for key, value in found.items()})
    model = ViLMedSAMModel(recipe, plain_machine(np.float32))
    model.load_base(None)
    return model, trained
