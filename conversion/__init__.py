"""PyTorch checkpoints as Flax variables, without PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conversion.authors import authors_tensors, read_authors_checkpoint
    from conversion.clip_preprocessing import ClipInputs, clip_inputs
    from conversion.errors import ConversionError, UnknownModelError
    from conversion.families import model_types
    from conversion.pretrained import load_pretrained
    from conversion.tensor_files import read_tensors

# Each name loads when it is used, so that reading a JSON file need not wait for JAX.
_MODULES = {
    "authors_tensors": "authors",
    "read_authors_checkpoint": "authors",
    "ClipInputs": "clip_preprocessing",
    "clip_inputs": "clip_preprocessing",
    "ConversionError": "errors",
    "UnknownModelError": "errors",
    "model_types": "families",
    "load_pretrained": "pretrained",
    "read_tensors": "tensor_files",
}
__all__ = [
    "ClipInputs",
    "ConversionError",
    "UnknownModelError",
    "authors_tensors",
    "clip_inputs",
    "load_pretrained",
    "model_types",
    "read_authors_checkpoint",
    "read_tensors",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
