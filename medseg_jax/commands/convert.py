"""`medseg convert`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from medseg_jax.data.lookup import children
from medseg_jax.errors import UserError
from medseg_jax.files import PathLike, absolute
from medseg_jax.models.vilmedsam import from_authors_checkpoint
from medseg_jax.saved_model import save_model


def import_authors_checkpoint(source: str, destination: PathLike, overrides: Mapping[str, Any]) -> None:
    out = absolute(destination)
    if out.is_file() or children(out):
        raise UserError(f"{out} is not empty. Choose a new folder for --out.")
    model, recipe, trained = from_authors_checkpoint(Path(source).expanduser(), overrides)
    save_model(out, model, recipe, trained, seen={"train": [], "val": []})
