"""The folder of a model exported to PyTorch. Neither writing nor reading it needs PyTorch."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conversion.errors import ConversionError
from conversion.json_files import read_json, write_json
from conversion.tensor_files import Tensors, open_tensors, write_tensors
from conversion.trained import Architecture
from medseg_nn.masks import Tree

EXPORT_DESCRIPTION, _WEIGHTS, _VERSION = "export.json", "model.safetensors", 1


@dataclasses.dataclass(frozen=True)
class Exported:
    weights: Path
    description: dict[str, Any]
    architecture: Architecture
    tensors: Tensors

    @property
    def folder(self) -> Path:
        return self.weights.parent

    def variables(self) -> dict[str, Any]:
        architecture = self.architecture
        return architecture.names.to_variables(self.tensors, architecture.shapes, str(self.weights))


def write_export_description(
    folder: Path, target: str, architecture: Architecture, details: Mapping[str, Any]
) -> None:
    """`details` has at least the `preprocessing`."""
    stated = {"format_version": _VERSION, "target": target, "family": architecture.family}
    config = dataclasses.asdict(architecture.config)
    write_json(folder / EXPORT_DESCRIPTION, {**stated, "architecture": config, **details})


def write_state_dict(folder: Path, architecture: Architecture, variables: Tree) -> None:
    tensors = architecture.to_torch(variables)
    write_tensors(folder / _WEIGHTS, tensors, tensors.items())


def open_exported(source: Path) -> Exported:
    """`source` is the folder, or a state dict in it to take in place of the exported one."""
    weights = source if source.is_file() else source / _WEIGHTS
    folder = weights.parent
    file = folder / EXPORT_DESCRIPTION
    description = read_json(file, _VERSION)
    if description.get("target") != "pytorch":
        raise ConversionError(f"{folder} was exported to {description.get('target')}, not to pytorch.")
    try:
        architecture = Architecture.described_by(description["family"], description)
    except (KeyError, ValueError) as error:
        raise ConversionError(f"{file} describes no model that loads. Export it again.") from error
    tensors = architecture.names.respelt(open_tensors(weights), str(weights))
    return Exported(weights, description, architecture, tensors)
