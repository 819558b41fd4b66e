"""Checkpoints in the format of Simple-ViLMedSAM's authors, as models of ours."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from conversion import read_authors_checkpoint
from medseg_jax.errors import UserError
from medseg_jax.models.attributor import Attributor
from medseg_jax.models.bases import load_base
from medseg_jax.models.vilmedsam import SAM_NAMES, ViLMedSAMModel, architecture_of, model_config
from medseg_jax.recipes import load_recipe, override
from medseg_jax.settings import Recipe, ViLMedSAMSettings
from medseg_nn.masks import Tree, merge
from vilmedsam_jax import DecoderConfig, ViLMedSAM


def from_authors_checkpoint(path: Path, overrides: Mapping[str, Any]) -> tuple[ViLMedSAMModel, Recipe, Tree]:
    """The model in the authors' files, its recipe, and its trained variables. No CLIP is loaded."""
    recipe = load_recipe("vilmedsam", overrides)
    named = architecture_of("sam", overrides["model.sam"]) if "model.sam" in overrides else None
    config, trained = read_authors_checkpoint(
        path, model_config(cast(ViLMedSAMSettings, recipe.model), named).sam if named else None
    )
    found = {
        "rank": config.rank,
        "image_size": config.image_size,
        "preprocessing": "authors",
        "prompter": True,
        "decoder": True,
    }
    if fixed := [key for key in found if f"model.{key}" in overrides]:
        raise UserError(f"model.{fixed[0]} is fixed by {path}, and cannot be set.")
    found["sam"] = overrides.get("model.sam") or SAM_NAMES[config.sam]
    recipe = override(recipe, {f"model.{key}": value for key, value in found.items()})

    settings = cast(ViLMedSAMSettings, recipe.model)
    if (base := load_base("sam", settings.sam, None)) is None or config.decoder != DecoderConfig():
        raise UserError(f"{path} needs a pretrained SAM, and a decoder of the published size.")
    variables = merge({"params": {"sam": base.params}}, trained)
    return (
        ViLMedSAMModel(ViLMedSAM(config), settings, variables, Attributor(recipe), base.record),
        recipe,
        trained,
    )
