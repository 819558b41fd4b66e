"""The folder of a model exported to PyTorch. Neither writing nor reading it needs PyTorch."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from conversion.checksums import checksums, require_unchanged
from conversion.errors import ConversionError
from conversion.json_files import read_json, write_json
from conversion.model_descriptions import Network, Training, check_description, check_network, with_checksums
from conversion.tensor_files import Tensors, open_tensors, write_tensors
from conversion.trained import Architecture
from medseg_nn.masks import Tree

EXPORT_DESCRIPTION, _WEIGHTS, _VERSION = "export.json", "model.safetensors", 2
_REMEDY = "Copy the whole export again, or export the model anew."


class _Description(Network, Training):
    target: Literal["pytorch"]
    family: Literal["l3seg", "vilmedsam"]


@dataclasses.dataclass(frozen=True)
class Exported:
    weights: Path
    description: dict[str, Any]
    architecture: Architecture
    tensors: Tensors

    @property
    def folder(self) -> Path:
        return self.weights.parent

    @property
    def has_checksums(self) -> bool:
        return self.description["format_version"] > 1

    def require_other_files(self) -> None:
        """Those beside the weights, which the way back needs as they were exported."""
        stored = self.description["checksums"] if self.has_checksums else {}
        require_unchanged(self.folder, {name: stored[name] for name in stored.keys() - {_WEIGHTS}}, _REMEDY)

    def variables(self) -> dict[str, Any]:
        architecture = self.architecture
        return architecture.names.to_variables(self.tensors, architecture.shapes, str(self.weights))


def write_export_description(
    folder: Path, target: str, architecture: Architecture, details: Mapping[str, Any]
) -> None:
    """Call it last: it has the other files' checksums. `details` has at least the `preprocessing`."""
    stated = {"format_version": _VERSION, "target": target, "family": architecture.family}
    config = dataclasses.asdict(architecture.config)
    names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    content = with_checksums({**stated, "architecture": config, **details}, checksums(folder, names))
    write_json(folder / EXPORT_DESCRIPTION, content)


def write_state_dict(folder: Path, architecture: Architecture, variables: Tree) -> None:
    tensors = architecture.to_torch(variables)
    write_tensors(folder / _WEIGHTS, tensors, tensors.items())


def open_exported(source: Path) -> Exported:
    """`source` is the folder, or a state dict in it to take in place of the exported one."""
    weights = source if source.is_file() else source / _WEIGHTS
    folder = weights.parent
    file = folder / EXPORT_DESCRIPTION
    description = read_json(file, _VERSION)
    if (target := description.get("target")) in ("stablehlo", "authors"):
        raise ConversionError(f"{folder} was exported to {target}, not to pytorch.")
    check_description(description, _Description, file, _REMEDY)
    check_network(description["family"], description, file, _REMEDY)
    if not weights.is_file():
        raise ConversionError(f"{weights} is missing. {_REMEDY}")
    if description["format_version"] > 1 and weights.name == _WEIGHTS:
        remedy = f"{_REMEDY} Save weights that you have tuned under another name, and give that file."
        require_unchanged(folder, {_WEIGHTS: description["checksums"].get(_WEIGHTS, "")}, remedy)
    architecture = Architecture.described_by(description["family"], description)
    tensors = architecture.names.respelt(open_tensors(weights), str(weights))
    return Exported(weights, description, architecture, tensors)
