"""What `medseg convert` and `medseg export` share."""

import contextlib
import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from conversion.trained import Architecture
from medseg_jax.config.recipes import override
from medseg_jax.errors import UserError
from medseg_jax.models.bases import PretrainedBase
from medseg_jax.models.initial import initial_variables
from medseg_jax.models.l3seg.encoders import SLOTS
from medseg_jax.models.saved import SavedModel
from medseg_jax.models.vilmedsam.architecture import SAM
from medseg_jax.storage.files import PathLike, absolute, is_local, require_empty, staged_folder
from medseg_nn.masks import Tree

# In an export: stored parameters that are no part of the network, which are a random or changed CLIP's.
SIDE_WEIGHTS = "side.safetensors"
_SLOTS = SLOTS | {"sam": SAM}


class WholeModel(NamedTuple):
    """`variables` include the frozen weights of the `bases`."""

    architecture: Architecture
    variables: Tree
    bases: dict[str, PretrainedBase]


def load_whole_model(saved: SavedModel, overrides: Mapping[str, Any]) -> WholeModel:
    settings = override(saved.recipe, overrides).model
    if not settings.bases or any(base.get("registered") for base in saved.description["bases"].values()):
        raise UserError(
            f"{saved.folder} cannot be exported. Only the papers' models on built-in encoders can."
        )
    architecture = Architecture.described_by(settings.family, saved.description)
    encoders = {key: source for key, source in settings.bases.items() if key in architecture.shapes["params"]}
    if others := [key for key in overrides if key.removeprefix("model.") not in encoders]:
        keys = " or ".join(f"model.{key}" for key in encoders)
        raise UserError(
            f"{others[0]} cannot be set here. Only {keys} can, to say where those weights are now."
        )
    bases = {key: base for key, source in encoders.items() if (base := _SLOTS[key].load(source, saved))}
    pretrained = {"params": {key: base.params for key, base in bases.items()}}
    example, apart = list(architecture.inputs(1).values()), settings.bases.keys() - encoders.keys()
    variables = initial_variables(architecture.module, example, pretrained, 0, saved, apart)
    return WholeModel(architecture, variables, bases)


@contextlib.contextmanager
def new_folder(destination: PathLike) -> Iterator[Path]:
    """A hidden folder to write in, whose content reaches `destination` only if all goes well."""
    if not is_local(destination):
        raise UserError(f"{destination} is not a local path. Give a local --out, and copy the result there.")
    require_empty(absolute(destination))
    with staged_folder(absolute(destination)) as folder:
        yield Path(folder)
        require_empty(absolute(destination))  # Another job may have written there meanwhile.


def require_pytorch(option: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise UserError(f"{option} needs PyTorch. Run `pip install '.[torch]'` in the medseg-jax checkout.")
