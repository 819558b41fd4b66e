"""`medseg convert`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conversion.authors import is_authors_checkpoint
from conversion.checkpoint import CONVERTED_LAYOUT, open_checkpoint
from conversion.converted import write_descriptions, write_parameters
from conversion.exported import EXPORT_DESCRIPTION
from conversion.sources import VOCABULARIES, fetch
from medseg_jax.errors import UserError
from medseg_jax.porting.convert_model import import_authors_checkpoint, import_export
from medseg_jax.porting.verify import print_errors
from medseg_jax.porting.whole_model import new_folder, require_pytorch
from medseg_jax.runtime.console import say


def convert(source: str, out: str, revision: str | None, verify: bool, overrides: Mapping[str, Any]) -> None:
    path = Path(source).expanduser()
    if revision and path.exists():
        raise UserError(f"--revision is for a hub name, and {source} is on this machine.")
    if verify:
        require_pytorch("--verify")
        # `transformers` would list the task heads that it leaves out, above our own table.
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if (path / "best_model.pth").is_file() and (path / "lora").is_dir():
        path /= "best_model.pth"

    with new_folder(out) as folder:
        if path.is_file() and is_authors_checkpoint(path):
            import_authors_checkpoint(path, folder, verify, overrides)
        elif ((path.parent if path.is_file() else path) / EXPORT_DESCRIPTION).is_file():
            import_export(path, folder, verify, overrides)
        else:
            _convert_encoder(source, revision, folder, verify, overrides)


def _convert_encoder(
    source: str, revision: str | None, folder: Path, verify: bool, settings: Mapping[str, Any]
) -> None:
    repository = fetch(source, revision)
    checkpoint = open_checkpoint(repository, settings)
    if checkpoint.layout == CONVERTED_LAYOUT:
        raise UserError(f"{source} is converted already. Name it in a recipe as it is.")
    say(f"Converting a {checkpoint.config['model_type']} model in {checkpoint.layout}'s layout.")
    origin = {"source": source, "revision": repository.revision, "layout": checkpoint.layout}
    write_parameters(folder, checkpoint.shapes, checkpoint.stream(), origin)
    write_descriptions(folder, repository, checkpoint.config)

    if verify:
        from conversion.twins.verification import verify_encoder

        print_errors(verify_encoder(checkpoint, folder))
    reads_text = not {"words", "text"}.isdisjoint(checkpoint.shapes)
    if reads_text and not any((folder / name).exists() for name in VOCABULARIES):
        say(
            "The source has no tokenizer. To use the model in a recipe, copy its tokenizer's files beside it."
        )
