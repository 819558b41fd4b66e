"""Trained models on PyTorch's side: an export as a module, and the authors' two files."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from conversion.authors import authors_tensors
from conversion.errors import ConversionError
from conversion.exported import open_exported
from conversion.tensor_files import Tensors
from conversion.trained import Architecture
from conversion.twins.encoders import as_state_dict, load_tensors
from conversion.twins.l3seg import L3SegTwin
from conversion.twins.vilmedsam import ViLMedSAMTwin
from medseg_nn.masks import Tree

_TWINS: dict[str, Callable[[Any], nn.Module]] = {"l3seg": L3SegTwin, "vilmedsam": ViLMedSAMTwin}


def load_exported(folder: str | os.PathLike[str]) -> nn.Module:
    """The model that `medseg export --to pytorch` wrote, in evaluation mode."""
    exported = open_exported(Path(folder))
    twin = build_twin(exported.architecture, exported.tensors)
    for name, tensor in twin.state_dict().items():
        if not tensor.isfinite().all():
            raise ConversionError(f"{name} in {exported.weights} is not finite. Export the model anew.")
    return twin


def build_twin(architecture: Architecture, tensors: Tensors) -> nn.Module:
    twin = _TWINS[architecture.family](architecture.config)
    load_tensors(twin, tensors, architecture.names)
    return twin.eval()


def write_authors_checkpoint(folder: Path, architecture: Architecture, variables: Tree) -> None:
    decoder, lora = map(as_state_dict, authors_tensors(architecture.config, variables))
    (folder / "lora").mkdir()
    torch.save({"model": decoder}, folder / "best_model.pth")
    torch.save(lora, folder / "lora" / "best_model.pth")
