"""`medseg export`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

from conversion.checkpoint import describe
from conversion.converted import write_descriptions
from conversion.exported import write_export_description, write_state_dict
from conversion.stablehlo import write_stablehlo
from conversion.tensor_files import write_tensors
from conversion.trained import merge_lora
from medseg_jax.config.recipes import override
from medseg_jax.errors import UserError
from medseg_jax.models.places import note_places, records_without_paths, without_paths
from medseg_jax.models.registry import read_saved_model
from medseg_jax.models.saved import TOKENIZER, SavedModel, first_not_finite
from medseg_jax.models.tokenizers import require_encoders_tokenizer
from medseg_jax.porting.whole_model import SIDE_WEIGHTS, load_whole_model, new_folder, require_pytorch
from medseg_jax.storage.files import PathLike

_TOKENS = 64


def export(
    run: PathLike, target: str, out: PathLike, merged: bool, tokens: int | None, overrides: Mapping[str, Any]
) -> None:
    saved = read_saved_model(run)
    if tokens and (target, saved.recipe.model.family) != ("stablehlo", "l3seg"):
        raise UserError("--tokens has an effect only on L³Seg --to stablehlo, so leave it out.")
    if target == "authors":
        _check_for_authors(saved, merged)
    with new_folder(out) as folder:
        architecture, variables, bases = load_whole_model(saved, overrides)
        if saved.tokenizer is not None:
            if "text" in bases and not saved.has_checksums:
                encoder, vocabulary = bases["text"].repository, architecture.config.text.vocabulary
                require_encoders_tokenizer(saved.tokenizer, saved.folder / TOKENIZER, encoder, vocabulary)
            (folder / TOKENIZER).write_bytes(saved.tokenizer)
        records = saved.description["bases"]
        recipe = without_paths(saved.recipe, records)
        if merged:
            recipe = override(
                recipe, {f"model.{k}": v for k, v in architecture.settings_without_lora.items()}
            )
            architecture, variables = merge_lora(architecture, variables)
        if path := first_not_finite(flatten_dict(variables, sep="/")):
            raise UserError(f"{path} is not finite, so nothing was exported.")
        details = {
            "preprocessing": saved.description["preprocessing"],
            "bases": records_without_paths(records),
        }

        if target == "authors":
            from conversion.twins.exported import write_authors_checkpoint

            write_authors_checkpoint(folder, architecture, variables)
        elif target == "stablehlo":
            inputs = architecture.inputs(tokens or _TOKENS)
            write_stablehlo(folder, architecture, variables, inputs)
            details["inputs"] = {
                name: {"shape": ["batch", *x.shape[1:]], "dtype": x.dtype.name} for name, x in inputs.items()
            }
        else:
            write_state_dict(folder, architecture, variables)
            for key, base in bases.items():
                write_descriptions(folder / key, base.repository, describe(base.repository)[1])
            _write_side_weights(folder, saved, variables["params"])
            details |= {"recipe": recipe.model_dump(mode="json"), "seen": saved.seen}
            note_places(saved.recipe, records)  # The way back looks for a CLIP, which is not exported.

        write_export_description(folder, target, architecture, details)


def _write_side_weights(folder: Path, saved: SavedModel, network: Mapping[str, Any]) -> None:
    side = {key: params for key, params in saved.variables["params"].items() if key not in network}
    if tensors := flatten_dict(side, sep="/"):
        write_tensors(folder / SIDE_WEIGHTS, tensors, tensors.items())


def _check_for_authors(saved: SavedModel, merged: bool) -> None:
    if not saved.description["preprocessing"].get("as_authors"):
        raise UserError(
            f"{saved.folder} is not a Simple-ViLMedSAM trained with model.preprocessing=authors, so the "
            "authors' code would feed it the wrong colours. Export it --to pytorch."
        )
    config = saved.description["architecture"]
    is_whole = config["rank"] and config["prompter"] and config["interaction"]
    if merged or not is_whole or "sam" not in saved.description["bases"]:
        raise UserError(
            "The authors' code needs a pretrained SAM with unmerged LoRA, the prompter and the whole "
            "decoder. Export this model --to pytorch."
        )
    require_pytorch("--to authors")
