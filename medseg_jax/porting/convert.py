"""`medseg convert`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conversion.authors import is_authors_checkpoint
from conversion.checkpoint import CONVERTED_LAYOUT, Checkpoint, open_checkpoint
from conversion.converted import copy_tokenizer, write_parameters, write_settings
from conversion.exported import EXPORT_DESCRIPTION
from conversion.sources import ADAPTER_CONFIG, Repository, fetch, fetch_tokenizer, has_tokenizer
from conversion.tokenizer_files import check_tokenizer_files, read_tokenizer, require_fitting_tokenizer
from medseg_jax.errors import UserError
from medseg_jax.porting.convert_model import import_authors_checkpoint, import_export
from medseg_jax.porting.verify import print_errors
from medseg_jax.porting.whole_model import new_folder, require_pytorch
from medseg_jax.runtime.console import say
from medseg_jax.runtime.failures import user_errors
from medseg_jax.storage.files import PathLike

# Embeddings are padded for speed, to a multiple of this at most.
_MOST_PADDING = 128


@user_errors()
def convert(
    source: PathLike,
    out: PathLike,
    revision: str | None = None,
    verify: bool = False,
    overrides: Mapping[str, Any] | None = None,
    prefix: str | None = None,
    tokenizer: PathLike | None = None,
) -> None:
    """Write the PyTorch model `source` to the new folder `out`, for Flax.

    Args:
        overrides: What shapes cannot tell of a file without a configuration.
        prefix: Where an encoder lies in a larger model.
        tokenizer: The folder or hub name of a text encoder's tokenizer, in place of any beside the weights.
    """
    path, overrides = Path(source).expanduser(), overrides or {}
    if revision and path.exists():
        raise UserError(f"--revision is for a hub name, and {source} is on this machine.")
    if verify:
        require_pytorch("--verify")
        # `transformers` would list the task heads that it leaves out, above our own table.
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if (path / "best_model.pth").is_file() and (path / "lora").is_dir():
        path /= "best_model.pth"

    with new_folder(out) as folder:
        is_authors = path.is_file() and is_authors_checkpoint(path)
        if is_authors or ((path.parent if path.is_file() else path) / EXPORT_DESCRIPTION).is_file():
            if prefix or tokenizer:
                raise UserError(f"{source} is converted whole, so leave out --prefix and --tokenizer.")
            (import_authors_checkpoint if is_authors else import_export)(path, folder, verify, overrides)
        else:
            checkpoint = open_checkpoint(fetch(source, revision, part=bool(prefix)), overrides, prefix)
            _convert_encoder(os.fspath(source), checkpoint, tokenizer, folder, verify)


def _convert_encoder(
    source: str, checkpoint: Checkpoint, tokenizer: PathLike | None, folder: Path, verify: bool
) -> None:
    repository = checkpoint.repository
    if checkpoint.layout == CONVERTED_LAYOUT:
        raise UserError(f"{source} is converted already. Name it in a recipe as it is.")
    merging = f", with the LoRA in {checkpoint.adapter.name} merged" if checkpoint.adapter else ""
    say(f"Converting a {checkpoint.config['model_type']} model in {checkpoint.layout}'s layout{merging}.")
    for other in sorted(repository.folder.glob(f"*/{ADAPTER_CONFIG}")):
        say(f"The adapter in {other.parent} is left out. To merge it, put its files beside the weights.")

    write_settings(folder, repository, checkpoint.config)
    _add_tokenizer(checkpoint, tokenizer, folder)
    # A local name, even a relative one, is no business of those who get the folder.
    name = source if repository.revision else None
    origin = {"source": name, "revision": repository.revision, "layout": checkpoint.layout}
    write_parameters(folder, checkpoint.shapes, checkpoint.stream(), origin)
    if verify:
        from conversion.twins.verification import verify_encoder

        print_errors(verify_encoder(checkpoint, folder))


def _add_tokenizer(checkpoint: Checkpoint, given: PathLike | None, folder: Path) -> None:
    config = checkpoint.module.config
    vocabulary = getattr(getattr(config, "text", config), "vocabulary", None)
    if vocabulary is None:
        if given:
            raise UserError(
                f"A {checkpoint.config['model_type']} model reads no text. Leave out --tokenizer."
            )
        return
    source = fetch_tokenizer(given) if given else checkpoint.repository.folder
    if not given and not has_tokenizer(source):
        say("The source has no tokenizer. To use the model in a recipe, convert it with --tokenizer.")
        return
    next(checkpoint.stream())  # First, since a configuration that misfits is not the tokenizer's fault.
    check_tokenizer_files(source)
    copy_tokenizer(source, folder)
    # The copy is read, since the encoder's config.json decides how.
    tokenizer = read_tokenizer(folder, source)
    require_fitting_tokenizer(tokenizer, vocabulary, checkpoint.config, source)
    # Size alone cannot tell a cased BERT's tokenizer from one that leaves some embeddings spare.
    stated = Repository(source).config().get("vocab_size", vocabulary) if given else vocabulary
    if stated != vocabulary and vocabulary - tokenizer.get_vocab_size() >= _MOST_PADDING:
        raise UserError(
            f"The tokenizer in {source} is that of an encoder with {stated} tokens, and this one has "
            f"{vocabulary}. Give the one that it was trained with."
        )
