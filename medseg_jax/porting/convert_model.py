"""`medseg convert` for a whole segmentation model: one of our exports, or the authors' checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from conversion import read_tensors
from conversion.authors import read_authors_decoder
from conversion.converted import write_descriptions, write_parameters
from conversion.exported import EXPORT_DESCRIPTION, Exported, open_exported
from conversion.sources import Repository
from conversion.tensor_files import Tensors
from medseg_jax.errors import UserError
from medseg_jax.models.bases import digest_parameters
from medseg_jax.models.model_folder import recipe_in, write_saved_model
from medseg_jax.models.registry import read_saved_model, save_model, stored_recipe
from medseg_jax.models.saved import INSIDE, TOKENIZER
from medseg_jax.models.tokenizers import require_encoders_tokenizer
from medseg_jax.porting.authors import from_authors_checkpoint
from medseg_jax.porting.verify import print_errors
from medseg_jax.porting.whole_model import SIDE_WEIGHTS, load_whole_model
from medseg_nn.masks import Tree, merge, partition, trainable_mask


def import_authors_checkpoint(path: Path, folder: Path, verify: bool, overrides: Mapping[str, Any]) -> None:
    model, trained = from_authors_checkpoint(path, overrides)
    save_model(epath.Path(folder), model, model.recipe, trained, seen={"train": [], "val": []})
    if verify:
        _verify(folder, {f"decoder.{name}": t for name, t in read_authors_decoder(path).items()})


def import_export(source: Path, folder: Path, verify: bool, overrides: Mapping[str, Any]) -> None:
    """The encoders become bases inside the model's folder: merging or PyTorch may have changed them."""
    if overrides:
        raise UserError(
            f"{next(iter(overrides))} cannot be set: {source} holds a whole model with its recipe."
        )
    exported = open_exported(source)
    exported.require_other_files()
    stated, variables = exported.description, exported.variables()
    params = variables["params"]
    encoders = [key for key in stated["bases"] if key in params]
    bases = stated["bases"] | {key: _write_base(exported, key, params[key], folder) for key in encoders}

    stored = merge(
        partition(params, exported.architecture.module.trainable_mask(params))[0],
        {key: tree for key, tree in params.items() if key not in encoders},
        unflatten_dict(read_tensors(side), sep="/")
        if (side := exported.folder / SIDE_WEIGHTS).exists()
        else {},
    )
    description = {key: stated[key] for key in ("architecture", "preprocessing")} | {"bases": bases}
    recipe = recipe_in(stated, stated["bases"], exported.folder / EXPORT_DESCRIPTION, stored_recipe)
    files = _tokenizer_of(exported)
    write_saved_model(
        epath.Path(folder), recipe, description, variables | {"params": stored}, files, stated["seen"]
    )
    if verify:
        _verify(folder, exported.tensors)


def _tokenizer_of(exported: Exported) -> dict[str, str]:
    file = exported.folder / TOKENIZER
    if not (TOKENIZER in exported.description["checksums"] if exported.has_checksums else file.exists()):
        return {}
    content = file.read_bytes()
    if not exported.has_checksums and "text" in exported.description["bases"]:
        encoder, vocabulary = (
            Repository(exported.folder / "text"),
            exported.architecture.config.text.vocabulary,
        )
        require_encoders_tokenizer(content, file, encoder, vocabulary)
    return {TOKENIZER: content.decode(errors="replace")}


def _write_base(exported: Exported, key: str, params: Tree, folder: Path) -> dict[str, Any]:
    """Write one encoder into the model's `folder`, and return its record."""
    described = Repository(exported.folder / key)
    if described.config_file() is None:
        raise UserError(f"{described.folder} has no config.json. Copy the whole of the exported folder.")
    frozen = partition(params, trainable_mask(params))[1]
    write_descriptions(folder / key, described, described.config())
    origin = {"source": "an export", "revision": None, "layout": "export"}
    write_parameters(folder / key, frozen, flatten_dict(frozen, sep="/").items(), origin)
    return {"source": INSIDE + key, "revision": None, "sha256": digest_parameters(frozen)}


def _verify(folder: Path, source: Tensors) -> None:
    """What was written to `folder` against the twin, which has the `source`'s tensors where there are any."""
    from conversion.twins.verification import verify_model

    architecture, variables, _ = load_whole_model(read_saved_model(folder), {})
    print_errors(verify_model(architecture, {**architecture.to_torch(variables), **source}, variables))
